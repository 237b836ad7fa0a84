"""The campaign of random calls, on Dask arrays in random chunks with NumPy arrays beside them."""

import campaign
import dask
import dask.array as da
import numpy as np
from support import as_tuple, only
from test_dask import assert_blocks_fit_chunks, refuse_to_compute
from trials import Trial

import arrayops as ao


class LazyTrial(Trial):
    def __init__(self, draws, name):
        super().__init__(draws, name)
        self.takes_out = self.changes_table = False

    def call(self, op, *args, **keywords):
        given = dict(enumerate(args)) | keywords
        arrays = [key for key, value in given.items() if isinstance(value, np.ndarray)]
        for key in [key for key in arrays if self.draws.chance(0.7)] or arrays[:1]:
            chunks = tuple(map(self._cut, given[key].shape))
            given[key] = da.from_array(given[key], chunks, name=False)
            self.notes.append((key, chunks, "are its chunks"))
        with dask.config.set(scheduler=refuse_to_compute):
            lazy = as_tuple(op(*[given.pop(key) for key in range(len(args))], **given))
        with dask.config.set(scheduler="synchronous"):
            results = tuple(map(np.asarray, dask.compute(*lazy)))
            for one, result in zip(lazy, results, strict=True):
                assert one.dtype == result.dtype
                if not np.isnan(one.size):
                    assert_blocks_fit_chunks(one)
        return results

    def _cut(self, size):
        """Some chunks may be empty."""
        cuts = [self.draws.form.randint(0, size) for _ in range(self.draws.pick([0, 0, 1, 1, 3]))]
        return tuple(np.diff([0, *sorted(cuts), size]).tolist())


def test_dout_may_have_empty_chunks_along_an_axis_of_length_one():
    x, dout = da.ones((4, 3, 1)), da.from_array(np.ones(1), ((0, 1),))
    for gradient, value in [
        (ao.squared_l2_norm_grad(x, dout, axis=0), 2),
        (ao.l2_norm_grad(x, dout, axis=0), 0.5),
        (ao.cos_sim_grad(x, x, dout, axis=0)[0], 0),
    ]:
        np.testing.assert_array_equal(gradient.compute(), np.full(x.shape, value))


@only("numpy")
def test_random_calls(request, xp, share):
    campaign.run(request, xp, share, quick=220, budgets={40: 40, 300: 55, 5000: 5}, kind=LazyTrial)
