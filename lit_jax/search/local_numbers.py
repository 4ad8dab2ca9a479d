"""Numbers as shops write them: 9,50 and 1.234,50, $5 and 9.50 USD. A whole column tells its decimal mark."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_CODES = (
    "AED ARS AUD BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR ISK JPY KES KRW MAD MXN MYR NGN "
    "NOK NZD PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR"
)
_WORDS = r"kr\.?|zł|Kč|Ft|lei|Fr\.|Rs\.?|Rp|TL|円|元"
_CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|{_CODES.replace(' ', '|')}|{_WORDS})"
_GAP = r"[ \x{a0}\x{202f}]?"
_DIGITS = r"(?:[0-9]{1,3}(?:[ '\x{2019}\x{a0}\x{202f}][0-9]{3})+(?:[.,][0-9]+)?|[0-9][0-9.,]*)"
AMOUNT = (
    rf"^(?P<sign>[-+]?)(?P<before>{_CURRENCY}?){_GAP}(?P<digits>-?{_DIGITS})(?:[.,]-)?{_GAP}(?P<after>{_CURRENCY}?)$"
)
# By decimal mark. The other mark may stand between thousands, and in India between lakhs.
_SPELLINGS = {
    ".": re.compile(r"-?([0-9]+|[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3})(\.[0-9]*)?"),
    ",": re.compile(r"-?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+)?"),
}
_PLAIN = r"^[-+]?[0-9]+(\.[0-9]*)?$"
_WITH_A_POINT = ("$", "US$", "£", "₹", "¥")  # when they stand first


def respelled(texts: pa.Array) -> pa.Array:
    """Writes a column's amounts as plain numbers. Those that the column leaves unclear stay as they are."""
    is_amount = pc.match_substring_regex(texts, AMOUNT)
    amounts = texts.filter(is_amount)
    if pc.all(pc.match_substring_regex(amounts, _PLAIN), min_count=0).as_py():
        return texts
    parts = pc.extract_regex(amounts, AMOUNT).to_pylist()
    if len({(part["before"] + part["after"]) for part in parts} - {""}) > 1:  # dollars do not compare with euros
        return texts

    readings = [_readings(part["sign"], part["digits"]) for part in parts]
    marks = {next(iter(each)) for each in readings if len(each) == 1}
    if not marks and any(part["before"] in _WITH_A_POINT for part in parts):
        marks = {"."}
    numbers = []
    for text, by_mark in zip(amounts.to_pylist(), readings, strict=True):
        possible = {number for mark, number in by_mark.items() if len(marks) != 1 or mark in marks}
        numbers.append(possible.pop() if len(possible) == 1 else text)
    return pc.replace_with_mask(texts, is_amount, pa.array(numbers, texts.type))


def _readings(sign: str, digits: str) -> dict[str, str]:
    """Gives the plain number for each decimal mark under which the digits are one."""
    digits = re.sub(r"[^-0-9.,]", "", digits)
    if sign and digits.startswith("-"):
        return {}
    return {
        mark: sign + re.sub(f"[^-0-9{mark}]", "", digits).replace(mark, ".")
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(digits)
    }
