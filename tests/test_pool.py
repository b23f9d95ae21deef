import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from torchconform.engine.pool import TEAMS_PER_GPU, Pool
from torchconform.plan.catalog import BUILT_IN_FOLDER, Case

CASE = Case("linear.plain", BUILT_IN_FOLDER / "linear.py", "test_plain")


def test_a_gpu_has_a_bounded_number_of_workers_which_are_reused():
    alive, counts, lock = set(), [], threading.Lock()

    def new_process(subject, device, mode):
        process = mock.Mock(subject=subject, stop=lambda: alive.remove(process))
        with lock:
            alive.add(process)
            counts.append(len(alive))
        return process

    def use(subject):
        with pool.team(subject, CASE, "eager", alone=False) as team:
            time.sleep(0.002)
            return team.processes[0].subject

    pool = Pool(mock.Mock(new_process=new_process), "cuda")
    subjects = [name for name in "abc" for _ in range(60)]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(use, subjects)) == subjects
    assert max(counts) == TEAMS_PER_GPU
    assert len(counts) < len(subjects) / 2
