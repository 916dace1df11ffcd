"""The constants of ITU-T T.81 that the kernels need."""

# Figure A.6: the place in its block of each coefficient. The diagonals are taken upwards and downwards by turns.
ZIGZAG = [
    8 * row + diagonal - row
    for diagonal in range(15)
    for row in range(8)[:: 1 if diagonal % 2 else -1]
    if 0 <= diagonal - row < 8
]

_DC_VALUES = frozenset(range(12))
_AC_VALUES = frozenset({0x00, 0xF0} | {zeros << 4 | size for zeros in range(16) for size in range(1, 11)})


def _definition(counts: str, first_values: str, values: frozenset[int]) -> bytes:
    """As in a DHT segment: its slot, the number of codes of each length, and their values. The last are in order."""
    first = bytes.fromhex(first_values)
    return (bytes.fromhex(f"00 {counts}") + first + bytes(sorted(values - set(first)))).ljust(17 + len(_AC_VALUES))


# Tables K.3 to K.6: DC for luminance and for chrominance, then AC for each.
STANDARD_HUFFMAN = [
    _definition("00010501010101010100000000000000", "", _DC_VALUES),
    _definition("00030101010101010101010000000000", "", _DC_VALUES),
    _definition(
        "0002010303020403050504040000017d",
        "01020300041105122131410613516107227114328191a1082342b1c11552d1f02433627282",
        _AC_VALUES,
    ),
    _definition(
        "00020102040403040705040400010277",
        "000102031104052131061241510761711322328108144291a1b1c109233352f0156272d10a162434e125f1",
        _AC_VALUES,
    ),
]
