"""How much memory a replay buffer has allocated."""

import numpy as np

from rlpipe.data import leaves


def allocated_bytes(buffer):
    storage = buffer.storage
    owners = [storage, *(pool for _, pool in leaves(storage._pools))]
    owners += [pool._frames for pool in owners[1:]]
    arrays = [value for owner in owners for value in vars(owner).values() if isinstance(value, np.ndarray)]
    return sum(array.nbytes for array in arrays) + sum(column.nbytes for _, column in leaves(storage._columns))
