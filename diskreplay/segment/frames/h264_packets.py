"""Checks the form of our H.264 packets before a decoder sees them (ITU-T H.264, section 7.3).

A packet is a series of NAL units, each after a start code. A keyframe's packet has the sequence
parameter set, the picture parameter set and one slice. Any other picture's packet is one slice,
which refers only to earlier pictures of its GOP. "Slice" is H.264's term here, and no timeslice.
"""

from collections.abc import Sequence

_START_CODE = b"\0\0\1"
# The types of NAL unit that we store.
_SLICE, _KEY_SLICE, _SEQUENCE_SET, _PICTURE_SET = 1, 5, 7, 8
_KEYFRAME_UNITS = [_SEQUENCE_SET, _PICTURE_SET, _KEY_SLICE]
# The profile "High", and "High 4:4:4 Predictive", which x264 uses for a crf of 0.
_HIGH_PROFILES = (100, 244)
# The chroma formats, and the picture order type which says that pictures are shown as decoded.
_GREY, _YUV420 = 0, 1
_DECODING_ORDER = 2
_MACROBLOCK_SIDE = 16
# All the fields that we check lie within this many bytes at the start of a unit.
_HEADER_BYTES = 24


def trimmed(packet: bytes) -> bytes:
    """Return an encoder's packet without the 600 bytes in which x264 describes its settings."""
    units = [unit.rstrip(b"\0") for unit in packet.split(_START_CODE)[1:]]
    return b"".join(
        _START_CODE + unit for unit in units if _unit_type(unit) in (*_KEYFRAME_UNITS, _SLICE)
    )


def is_keyframe(packet: bytes) -> bool:
    """Whether the packet begins with a sequence parameter set, as a keyframe does."""
    return packet.startswith(_START_CODE) and _unit_type(packet[3:4]) == _SEQUENCE_SET


def pictures(packets: Sequence[bytes], sides: Sequence[int], most_pictures: int) -> list[bytes]:
    """Return one packet for each picture of a GOP, splitting a first packet that joins several.

    Raises ValueError unless the packets are a keyframe and the pictures after it, in order, with
    the height and width `sides`, and at most `most_pictures` in all. Without this check, FFmpeg
    would allocate whatever size a header claims, and paint over a missing picture.
    """
    units = packets[0].split(_START_CODE, len(_KEYFRAME_UNITS) + most_pictures)[1:]
    picture_packets = [
        _START_CODE.join([b"", *units[:3]]),
        *(_START_CODE + unit for unit in units[3:]),
        *packets[1:],
    ]
    if list(map(_unit_type, units[:3])) != _KEYFRAME_UNITS or len(picture_packets) > most_pictures:
        raise ValueError(f"a group is not a keyframe and up to {most_pictures - 1} other pictures")
    number_bits = _check_sequence_set(_BitReader(units[0]), sides)
    for number, packet in enumerate(picture_packets[1:], 1):
        if packet.rfind(_START_CODE) != 0 or _unit_type(packet[3:4]) != _SLICE:
            raise ValueError("a video packet is not one picture")
        header = _BitReader(packet[3 : 3 + _HEADER_BYTES])
        for _ in range(3):  # Skip the first macroblock, the slice's type and its parameter set.
            header.golomb()
        if header.take(number_bits) != number % (1 << number_bits):
            raise ValueError("a group's pictures are out of order")
    return picture_packets


class _BitReader:
    """Reads the bit fields at the start of a NAL unit, one after another."""

    def __init__(self, unit: bytes) -> None:
        # Skip the unit's type, and remove the bytes that keep start codes out of its content.
        content = unit[1:_HEADER_BYTES].replace(b"\0\0\3", b"\0\0")
        self._value, self._bits_left = int.from_bytes(content), 8 * len(content)

    def take(self, count: int) -> int:
        """Read an unsigned number of `count` bits."""
        if count > self._bits_left:
            raise ValueError("a video packet's header is cut short")
        self._bits_left -= count
        field, self._value = divmod(self._value, 1 << self._bits_left)
        return field

    def golomb(self) -> int:
        """Read an unsigned number in Exp-Golomb code: n zeros, and then n + 1 bits."""
        zeros = self._bits_left - self._value.bit_length()
        return self.take(2 * zeros + 1) - 1


def _check_sequence_set(bits: _BitReader, sides: Sequence[int]) -> int:
    """Raise ValueError unless a sequence parameter set is one that we write for these `sides`.

    Returns the number of bits with which a slice gives its picture's number.
    """
    profile, _constraints_and_level, _id = bits.take(8), bits.take(16), bits.golomb()
    chroma, extra_depth = bits.golomb(), bits.golomb() + bits.golomb()
    _lossless, has_matrices, number_bits = bits.take(1), bits.take(1), 4 + bits.golomb()
    order_type, _references, _gaps = bits.golomb(), bits.golomb(), bits.take(1)
    columns, rows, is_progressive = 1 + bits.golomb(), 1 + bits.golomb(), bits.take(1)
    is_plain = chroma in (_GREY, _YUV420) and is_progressive and not (extra_depth or has_matrices)
    if profile not in _HIGH_PROFILES or order_type != _DECODING_ORDER or not is_plain:
        raise ValueError("a keyframe has parameters that are never written")
    if [rows, columns] != [-(-side // _MACROBLOCK_SIDE) for side in sides]:
        raise ValueError(
            f"a keyframe has {columns * _MACROBLOCK_SIDE}x{rows * _MACROBLOCK_SIDE} pixels"
        )
    return number_bits


def _unit_type(unit: bytes) -> int:
    """Return the type of a NAL unit from its first byte; 0 if it has none."""
    return int.from_bytes(unit[:1]) & 0b11111
