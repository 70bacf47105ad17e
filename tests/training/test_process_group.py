"""The collectives of ``ProcessGroup``, with ``torch.distributed`` mocked."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch

from skctr import _distributed
from skctr._distributed import ProcessGroup

# By step and rank. The message capacity must grow in the second step, and is oversized afterwards.
ID_COUNTS = [(3, 0, 5), (2, 40, 1), (0, 0, 0), (1, 1, 1)]
N_RANKS = 3


def make_gradients(step, rank, dtype):
    generator, n_ids = torch.Generator().manual_seed(N_RANKS * step + rank), ID_COUNTS[step][rank]
    *dense_gradients, embedding_gradients, ids = (
        torch.randint(50, shape, generator=generator)
        for shape in [(2, 3), (1,), (n_ids, 4), (n_ids,)]
    )
    return [gradient.float() for gradient in dense_gradients], ids, embedding_gradients.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dense_gradients_are_summed_and_embedding_gradients_concatenated(dtype, monkeypatch):
    """Each rank is a thread."""
    barrier, messages, thread_state = threading.Barrier(N_RANKS, timeout=30), {}, threading.local()

    def all_gather(buffers, message, group):
        messages[thread_state.rank] = message
        barrier.wait()
        for rank, buffer in enumerate(buffers):
            buffer.copy_(messages[rank])
        barrier.wait()

    def run_rank(rank):
        group, results = ProcessGroup(), []
        group.size, group.rank, thread_state.rank = N_RANKS, rank, rank
        for step in range(len(ID_COUNTS)):
            gradients = make_gradients(step, rank, dtype)
            results.append((gradients[0], *group.reduce_gradients(*gradients)))
        return results

    monkeypatch.setattr(_distributed, "dist", mock.Mock(all_gather=all_gather))
    with ThreadPoolExecutor(N_RANKS) as pool:
        for results in pool.map(run_rank, range(N_RANKS)):
            for step, result in enumerate(results):
                rank_gradients = (make_gradients(step, rank, dtype) for rank in range(N_RANKS))
                dense_gradients, ids, embedding_gradients = zip(*rank_gradients, strict=True)
                dense_sums = [sum(terms) for terms in zip(*dense_gradients, strict=True)]
                expected = dense_sums, torch.cat(ids), torch.cat(embedding_gradients)
                torch.testing.assert_close(result, expected)


def test_object_collectives_use_a_long_timeout_gloo_group_on_cuda(monkeypatch):
    dist = mock.Mock(**{"get_world_size.return_value": 2})
    monkeypatch.setattr(_distributed, "dist", dist)
    group = ProcessGroup(distributed=True, device=torch.device("cuda"))
    group.gather(1)
    group.broadcast(1)
    _distributed._get_cpu_group.cache_clear()
    dist.new_group.assert_called_once_with(backend="gloo", timeout=timedelta(days=1))
    for collective in (dist.all_gather_object, dist.broadcast_object_list):
        assert collective.call_args.kwargs["group"] is dist.new_group.return_value
