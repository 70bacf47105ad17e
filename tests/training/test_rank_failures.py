"""A data-parallel fit that loses a rank or a host, and resumes from its checkpoint."""

import multiprocessing
import os
import re
import signal
import time
from functools import partial

import joblib
import numpy as np
import pyarrow.dataset as ds
import pytest
from network_namespaces import INTERFACE, create_connected_hosts
from skorch.callbacks import Callback
from tables import compute_auc, make_small_dcn
from test_distributed import find_free_port

from skctr import _distributed
from skctr._data.sources import dataset as dataset_source

HOST_TIMEOUT_SECONDS = 2
ERROR_PATTERN = "Rank . of 2 cannot communicate with the other ranks.*checkpoint_dir"


class ActionInSecondEpoch(Callback):
    """Calls ``action`` once. Its state is in the class, since a checkpoint records parameters."""

    action, batch_count = None, 0

    def on_batch_end(self, net, **kwargs):
        ActionInSecondEpoch.batch_count += 1
        if len(net.history) == 2 and (action := ActionInSecondEpoch.action):
            ActionInSecondEpoch.action = None
            action()


def run_rank(rank, host, environment, action, data_directory, output_directory):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE="2")
    if host:
        with open(host.namespace_path) as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
    dataset_source.CHUNK_CELLS = 120_000
    _distributed._HOST_TIMEOUT_SECONDS = HOST_TIMEOUT_SECONDS
    ActionInSecondEpoch.action = action if rank else None
    model = make_small_dcn(
        max_epochs=2,
        batch_size=1500,
        learning_rate=0.01,
        batch_norm=True,
        dropout=0.1,
        time_column="price",  # trains an in-time and an out-of-time member
        callbacks=[ActionInSecondEpoch()],
    )
    dataset, checkpoint_dir = ds.dataset(data_directory), output_directory / "checkpoint"
    try:
        model.fit_dataset(dataset, "click", distributed=True, checkpoint_dir=checkpoint_dir)
    except RuntimeError as error:
        (output_directory / f"error-{rank}").write_text(str(error))
        raise
    result = model.set_params(callbacks=None), ActionInSecondEpoch.batch_count
    joblib.dump(result, output_directory / f"result-{rank}")


def run_job(data_directory, output_directory, hosts=(None, None), action=None):
    """Return the exit codes of two ranks. Rank 1 calls ``action`` during training."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "skctr._training.fit_dataset"])
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    if hosts[0]:
        environment |= {"MASTER_ADDR": hosts[0].address, "GLOO_SOCKET_IFNAME": INTERFACE}
    arguments = environment, action, data_directory, output_directory
    processes = [
        context.Process(target=run_rank, args=(rank, host, *arguments))
        for rank, host in enumerate(hosts)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def disconnect_host(host):
    time.sleep(0.2)  # so that the other rank waits, with all its data acknowledged
    host.run_ip(f"link set {INTERFACE} down")


def load_results(output_directory):
    return [joblib.load(output_directory / f"result-{rank}") for rank in range(2)]


@pytest.fixture(scope="module")
def assert_resumed_exactly(click_files, tmp_path_factory):
    """Return a function that compares both ranks' results with those of an uninterrupted job."""
    data_directory, _, _, X, y = click_files
    reference_directory = tmp_path_factory.mktemp("uninterrupted")
    assert run_job(data_directory, reference_directory) == [0, 0]
    reference, total_batch_count = load_results(reference_directory)[0]
    assert compute_auc(reference, X, y) > 0.75

    def assert_results_equal_reference(output_directory):
        for model, batch_count in load_results(output_directory):
            np.testing.assert_array_equal(model.predict_proba(X), reference.predict_proba(X))
            assert 0 < batch_count < total_batch_count

    return assert_results_equal_reference


def test_killed_rank_fails_its_peer_and_job_resumes_exactly(
    click_files, assert_resumed_exactly, tmp_path
):
    assert run_job(click_files[0], tmp_path, action=kill_process) == [1, -signal.SIGKILL]
    assert re.match(ERROR_PATTERN + ".*Connection", (tmp_path / "error-0").read_text())
    assert run_job(click_files[0], tmp_path) == [0, 0]
    assert_resumed_exactly(tmp_path)


def test_unreachable_host_fails_both_ranks_and_job_resumes_exactly(
    click_files, assert_resumed_exactly, tmp_path
):
    with create_connected_hosts() as hosts:
        run_on_hosts = partial(run_job, click_files[0], tmp_path, hosts)
        assert run_on_hosts(action=partial(disconnect_host, hosts[1])) == [1, 1]
        for rank in range(2):
            assert re.match(ERROR_PATTERN, (tmp_path / f"error-{rank}").read_text())
        hosts[1].run_ip(f"link set {INTERFACE} up")
        # The host timeout must not apply to a rank that is only slow.
        assert run_on_hosts(action=partial(time.sleep, HOST_TIMEOUT_SECONDS + 1)) == [0, 0]
    assert_resumed_exactly(tmp_path)
