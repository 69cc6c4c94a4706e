"""The Array API standard, revision 2025.12. Its functions compute at once on data, and build the graph on inputs."""

# ruff: noqa: F403
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from rabbet.frontend.xp import fft as fft
from rabbet.frontend.xp import indexing as indexing
from rabbet.frontend.xp import linalg as linalg
from rabbet.frontend.xp.arithmetic import *
from rabbet.frontend.xp.creation import *
from rabbet.frontend.xp.data_types import *
from rabbet.frontend.xp.indexing import *
from rabbet.frontend.xp.inspection import *
from rabbet.frontend.xp.logic import *
from rabbet.frontend.xp.manipulation import *
from rabbet.frontend.xp.products import *
from rabbet.frontend.xp.searching import *
from rabbet.frontend.xp.sets import *
from rabbet.frontend.xp.statistics import *
from rabbet.frontend.xp.transcendental import *
from rabbet.graph import dtypes as _dtypes

__array_api_version__ = "2025.12"

newaxis = None

bool = _dtypes.bool_
int8, int16, int32, int64 = _dtypes.int8, _dtypes.int16, _dtypes.int32, _dtypes.int64
uint8, uint16, uint32, uint64 = _dtypes.uint8, _dtypes.uint16, _dtypes.uint32, _dtypes.uint64
float16, bfloat16, float32, float64 = _dtypes.float16, _dtypes.bfloat16, _dtypes.float32, _dtypes.float64
complex64, complex128 = _dtypes.complex64, _dtypes.complex128
