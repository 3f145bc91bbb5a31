"""Faults among three ranks that no launcher watches over: the ranks must end by themselves."""

import re
import signal
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="deaths are seen through /proc")

WAITING = r"ranks 0, 2: waiting in mpi_sum_jax\(\)\n(.*\n)*? +\S*faulty.py:\d+ in <module>: distr"


def assert_failed(ranks, pattern):
    for rank in ranks:
        assert rank.status not in (0, None), rank.output
        assert "got a result" not in rank.output
        assert re.search(pattern, rank.output), rank.output


def test_a_raise_ends_every_rank(by_hand):
    ranks = by_hand("faulty.py", "raise", 1)
    assert_failed(ranks, r"rank 1 raised ValueError at \S*faulty.py:\d+: the batch is empty")
    assert "Traceback" in ranks[1].output


def test_a_raise_on_rank_0_ends_ranks_that_are_in_no_call(by_hand):
    ranks = by_hand("faulty.py", "raise-with-own-hook", 0, "busy")
    assert_failed(ranks, "rank 0 raised ValueError")
    assert "handled by the program" in ranks[0].output


def test_a_raise_ends_ranks_that_are_inside_their_own_collective(by_hand):
    assert_failed(by_hand("faulty.py", "raise", 2, "jit"), "rank 2 raised ValueError")


def test_a_shutdown_does_not_hide_a_raise(by_hand):
    ranks = by_hand("faulty.py", "raise-then-shutdown", 1, "barrier")
    assert_failed(ranks, "rank 1 raised ValueError")


def test_an_early_exit_is_named_and_keeps_its_status(by_hand):
    first, culprit, last = by_hand("faulty.py", "exit3", 1)
    assert_failed([first, last], "DistributedError: rank 1 exited while")
    assert culprit.status == 3


def test_a_killed_rank_is_named(by_hand):
    first, culprit, last = by_hand("faulty.py", "SIGKILL", 1, "barrier")
    assert_failed([first, last], r"DistributedError: rank 1 died \(pid \d+")
    assert culprit.status == -signal.SIGKILL


def test_a_different_shape_ends_every_rank(by_hand):
    assert_failed(by_hand("faulty.py", "other-shape", 2), "rank 2 differs from ranks 0, 1")


def test_a_sleeping_rank_is_named_with_every_stack(by_hand):
    ranks = by_hand("faulty.py", "sleep", 1, "sum", 1)
    assert_failed(ranks, r"mpi_sum_jax\(\) timed out after 1 s: rank 1 did not reach it")
    assert_failed(ranks[::2], WAITING)
    assert_failed(ranks[::2], r"rank 1: running\n(.*\n)*?.*time.sleep\(100\)")


def test_a_stopped_coordinator_is_named(by_hand):
    ranks = by_hand("faulty.py", "SIGSTOP", 0, "sum", 1, ignore=0)
    assert_failed(ranks[1:], "rank 0, which hosts the coordination service, did not answer")


def test_ctrl_c_ends_a_wait_and_then_the_job(by_hand):
    ranks = by_hand("faulty.py", "ctrl-c-in-call", 1, "busy")
    assert_failed(ranks[::2], "rank 1 was interrupted")
    assert_failed([ranks[1]], "KeyboardInterrupt")
    assert ranks[1].status == -signal.SIGINT
