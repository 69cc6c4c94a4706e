"""The black-box suite for every backend, ours and other packages':

@pytest.mark.parametrize("case", CASES, ids=str)
def test_operator(case):
    case.check("my-backend")
"""

from rabbet.backends.testing.case import Case
from rabbet.backends.testing.elementwise import ELEMENTWISE
from rabbet.backends.testing.products import PRODUCTS
from rabbet.backends.testing.structural import STRUCTURAL

CASES = [*ELEMENTWISE, *STRUCTURAL, *PRODUCTS]

__all__ = ["CASES", "Case"]
