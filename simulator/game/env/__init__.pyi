from .base import GameEnv as GameEnv
from .federated import RoundEnv as RoundEnv
from .opening import aec_env as aec_env
from .opening import parallel_env as parallel_env
from .replay import TableEnv as TableEnv
from .simulated import RunEnv as RunEnv
