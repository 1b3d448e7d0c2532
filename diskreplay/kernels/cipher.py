"""The cipher that orders a shuffled epoch."""

from diskreplay._util.arrays import Array


def encipher(numbers: Array, tables: Array, low_bits: int) -> Array:
    """Apply a Feistel network to each number, with one round for each row of `tables`.

    A round looks the number's `low_bits` up in its row, and XORs the number's other bits, moved
    down, into that entry. So each row needs `2**low_bits` entries.
    """
    if not (0 <= low_bits < 62 and tables.shape[1:] == (1 << low_bits,)):
        raise IndexError("the tables do not fit the low bits")
    for table in tables:
        numbers = table.take(numbers & (len(table) - 1)) ^ (numbers >> low_bits)
    return numbers
