import datetime
import decimal
import operator

import numpy as np
import pyarrow as pa
import pytest

from input_pipeline.errors import InputError
from lit_jax.search import filters
from lit_jax.search.cells import Column

SIGNS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "!=": operator.ne, ">=": operator.ge, ">": operator.gt}
TIMES = ["2024-01-31", "2024-01-31T12:00", "2024-01-31 9:05:30.25", "2024-02-01 00:00:00", "2023-12", "NaT"]
ZONED = ["2024-01-31T23:30:00-02:00", "2024-02-01 00:30:00 +0100", "2024-01-31 23:30:00 UTC"]


def meeting(cells, condition):
    column = Column(pa.chunked_array([cells]))
    return np.flatnonzero(filters.parse(condition, ["x", "id"]).holds(column)).tolist()


@pytest.mark.parametrize(
    ("cells", "condition", "rows"),
    [
        (["20.00", "20", "2e1", "+20", "200", "ask", ""], "x=20", [0, 1, 2, 3]),
        (["20.00", "19.50", "3"], "x=20.0 | 19.5", [0, 1]),
        (["20.00", "20", "3"], "x!=20", [2]),
        (["1.10", "1.1"], "x='1.10'", [0]),
        (["1.10", "1.1"], "id=1.1", [1]),
        (["007", "7", "7.0"], "x=7", [1, 2]),
        (["007", "7"], "x=007", [0]),
        (["9007199254740992", "9007199254740993"], "x=9007199254740993", [1]),
        (["9007199254740992", "9007199254740993"], "x>9007199254740992", [1]),
        (pa.array([19.99, 19.98, None], pa.float32()), "x>=19.99", [0]),
        ([str(float(np.float32(19.99))), "19.9899997"], "x>=19.99", [0]),
        ([str(float(np.float32(0.1)))], "x=0.1", [0]),
        (["1999", "2024", "2025"], "x>=2024", [1, 2]),
        (["true", "TRUE", "False", "unknown", ""], "x=True", [0, 1]),
        (["1", "0", ""], "x=false", [1]),
        (["true", "false", ""], "x=1", [0]),
        (["Yes", "No"], "x=true", [0]),
        (["N", "S", "NO"], "x=N", [0]),
        ([True, False, None], "x!=TRUE", [1, 2]),
        (TIMES, "x=2024-01-31", [0, 1, 2]),
        (TIMES, "x!=2024-01-31", [3, 4, 5]),
        (TIMES, "x=2024-01", [0, 1, 2]),
        (TIMES, "x<2024", [4]),
        (TIMES, "x=2024-01-31 09:05", [2]),
        (TIMES, "x>2024-01-31T09:05:30.2", [1, 3]),
        (TIMES, "x=NaT", [5]),
        (ZONED, "x=2024-01-31", [0, 2]),
        (ZONED, "x=2024-01-31T23:30Z", [1, 2]),
        (ZONED, "x>2024-02-01T02:00+01:00", [0]),
        (pa.array([datetime.datetime(2024, 1, 31, 8), None], pa.timestamp("ns", "UTC")), "x=2024-01-31", [0]),
        (["2024/01/31", "2024/01/31 10:00", "2024/02/01"], "x=2024-01-31", [0, 1]),
        (["Cafe\u0301", "Caf\u00e9", "Cafe"], "x=Caf\u00e9", [0, 1]),
        (["Cafe\u0301", "Caf\u00e9", "Cafe"], "x~fe\u0301", [0, 1]),
        (["20", "20,00"], "x='20'", [0]),
        (["9,50", "30,00", "1.234,50", "1.234", "19", ""], "x<20", [0, 4]),
        (["$1,299", "$25", "-$5"], "x>100", [0]),
        (["9.50 USD", "1,299.00 USD", "USD 20"], "x<=20", [0, 2]),
        (["1 234,50 \u20ac", "20,- \u20ac", "20\u00a0\u20ac", "5"], "x=20", [1, 2]),
        (["CHF 1'234.50", "CHF 12.00"], "x>1000", [0]),
        (["1.234", "2"], "x<2", [0]),
        (["20", "20,00"], "x=20,00", [1]),
        (["2024-31", "A-1"], "x=2024-31", [0]),
        (["1" * 30_000, "1" * 29_999, "5"], "x>" + "1" * 29_999, [0]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_cells_compare_as_the_values_that_they_spell(cells, condition, rows):
    assert meeting(cells, condition) == rows


@pytest.mark.parametrize(
    "condition",
    ["x>2024-31-01", "x<2023-02-29", "x>2024-13", "x>2024-01-31 25:00", "x=2024-31-01", "x=31/01/2024", "x>5"],
)
def test_what_is_no_date_is_not_compared_with_dates(condition):
    with pytest.raises(InputError, match="2024-01-31"):
        meeting(TIMES, condition)


@pytest.mark.parametrize(
    ("cell", "condition"),
    [(cell, "x=20") for cell in ("20,000", "1.234 \u20ac", "1,2,3")]
    + [
        (cell, "x!=2024-01-31") for cell in ("31/01/2024", "1/31/24 10:00", "31.01.2024", "31 Jan 2024", "Jan 31, 2024")
    ],
)
def test_a_local_spelling_that_might_equal_the_value_is_refused_and_not_missed(cell, condition):
    with pytest.raises(InputError, match=r"a row has .* in quotes"):
        meeting(["", cell], condition)


@pytest.mark.parametrize("cells", [["$5", "5 \u20ac"], ["9,50", "9.50", "1,234"]])
def test_two_currencies_or_two_decimal_marks_are_refused(cells):
    with pytest.raises(InputError, match="a row has"):
        meeting(cells, "x<20")


def test_a_cell_that_is_no_date_and_a_long_value_that_is_no_number_are_refused():
    with pytest.raises(InputError, match="a row has '2024-31-01'"):
        meeting(["2024-01-01", "2024-31-01"], "x>2024-01-01")
    with pytest.raises(InputError, match="needs a number") as refusal:
        meeting(["1"], "x<" + "1" * 1_000_000 + "x")  # hours, for a pattern that backtracks
    assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("sign", SIGNS)
def test_numbers_and_days_compare_as_python_s_do(sign):
    rng = np.random.default_rng(0)
    prices = [f"{value / 4:.{digits}f}" for value, digits in rng.integers([-20, 0], [20, 4], (200, 2))]
    times = [datetime.datetime(2024, 2, 27) + datetime.timedelta(hours=int(x)) for x in rng.integers(0, 120, 200)]
    for price, time in zip(prices[:5], times, strict=False):
        wanted = [SIGNS[sign](decimal.Decimal(cell), decimal.Decimal(price)) for cell in prices]
        assert meeting(prices, f"x{sign}{price}") == np.flatnonzero(wanted).tolist()
        wanted = [SIGNS[sign](cell.date(), time.date()) for cell in times]
        assert meeting([cell.isoformat() for cell in times], f"x{sign}{time.date()}") == np.flatnonzero(wanted).tolist()
