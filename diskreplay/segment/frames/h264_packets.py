"""The form of our H.264 packets, which is checked before a decoder sees them (ITU-T H.264, 7.3).

A packet is NAL units, each after a start code. A keyframe's are the two parameter sets and one
slice. Any other picture's is one slice, which refers only to earlier pictures of its group.
"""

from collections.abc import Sequence

_START = b"\0\0\1"
_SLICE, _KEY_SLICE, _SEQUENCE_SET, _PICTURE_SET = 1, 5, 7, 8
_KEYFRAME = [_SEQUENCE_SET, _PICTURE_SET, _KEY_SLICE]
_HIGH_PROFILES = (100, 244)
_BLOCK_SIDE = 16
_HEADER_BYTES = 24


def trimmed(packet: bytes) -> bytes:
    """An encoder's packet, without the 600 bytes in which x264 describes its settings."""
    units = [unit.rstrip(b"\0") for unit in packet.split(_START)[1:]]
    return b"".join(_START + unit for unit in units if _type(unit) in (*_KEYFRAME, _SLICE))


def is_keyframe(packet: bytes) -> bool:
    """Whether it begins like one."""
    return packet.startswith(_START) and _type(packet[3:4]) == _SEQUENCE_SET


def pictures(packets: Sequence[bytes], sides: Sequence[int], most: int) -> list[bytes]:
    """A group's packets, with a first one that is several joined taken apart.

    Raises ValueError unless they are at most `most` pictures of that size, in their order. FFmpeg
    would allocate what a header claims, and paint over a missing picture.
    """
    units = packets[0].split(_START, len(_KEYFRAME) + most)[1:]
    found = [_START.join([b"", *units[:3]]), *(_START + unit for unit in units[3:]), *packets[1:]]
    if list(map(_type, units[:3])) != _KEYFRAME or len(found) > most:
        raise ValueError(f"a group is not a keyframe and up to {most - 1} other pictures")
    number_bits = _check_sequence(_Bits(units[0]), sides)
    for number, packet in enumerate(found[1:], 1):
        if packet.rfind(_START) != 0 or _type(packet[3:4]) != _SLICE:
            raise ValueError("a video packet is not one picture")
        header = _Bits(packet[3 : 3 + _HEADER_BYTES])
        for _ in ("first block", "type", "parameter set"):
            header.golomb()
        if header.take(number_bits) != number % (1 << number_bits):
            raise ValueError("a group's pictures are out of order")
    return found


class _Bits:
    """The fields at the start of a unit."""

    def __init__(self, unit: bytes) -> None:
        content = unit[1:_HEADER_BYTES].replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(content), 8 * len(content)

    def take(self, count: int) -> int:
        if count > self._left:
            raise ValueError("a video packet's header is cut short")
        self._left -= count
        field, self._value = divmod(self._value, 1 << self._left)
        return field

    def golomb(self) -> int:
        zeros = self._left - self._value.bit_length()
        return self.take(2 * zeros + 1) - 1


def _check_sequence(bits: _Bits, sides: Sequence[int]) -> int:
    """Returns how many bits a picture's number has."""
    profile, _constraints_and_level, _id = bits.take(8), bits.take(16), bits.golomb()
    chroma, extra_depth = bits.golomb(), bits.golomb() + bits.golomb()
    _lossless, has_matrices, number_bits = bits.take(1), bits.take(1), 4 + bits.golomb()
    order_type, _references, _gaps = bits.golomb(), bits.golomb(), bits.take(1)
    columns, rows, is_progressive = 1 + bits.golomb(), 1 + bits.golomb(), bits.take(1)
    is_plain = chroma <= 1 and is_progressive and not (extra_depth or has_matrices)
    if profile not in _HIGH_PROFILES or order_type != 2 or not is_plain:
        raise ValueError("a keyframe has parameters that are never written")
    if [rows, columns] != [-(-side // _BLOCK_SIDE) for side in sides]:
        raise ValueError(f"a keyframe has {columns * _BLOCK_SIDE}x{rows * _BLOCK_SIDE} pixels")
    return number_bits


def _type(unit: bytes) -> int:
    return int.from_bytes(unit[:1]) & 0b11111
