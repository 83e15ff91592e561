"""Several ranks on a machine that may have only one GPU."""

import os

from tests.helpers import KGDIST

SAME_CARD = ["env", f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}"]
AS_HOSTS = [*SAME_CARD, "bash", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "-", *KGDIST]  # NCCL then accepts them
