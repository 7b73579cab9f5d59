"""Argument checks, one route, plans, autograd and registration: all that stands before a kernel.

The records of a step are passed on from here, since no higher layer imports `kernels`.
"""

from robustops.kernels.interface import Cvar as Cvar
from robustops.kernels.interface import Dro as Dro
from robustops.kernels.interface import Elements as Elements
from robustops.kernels.interface import Operands as Operands
from robustops.kernels.interface import Rows as Rows
from robustops.kernels.interface import Share as Share
from robustops.kernels.interface import Total as Total
