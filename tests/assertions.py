from functools import partial

import torch

assert_close = partial(torch.testing.assert_close, check_dtype=False)
