"""Measurements in several threads, and beside threads that do something else."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import pyclever
from precisions import matmul_precision
from pyclever.adapter.modules import in_eval_mode
from toys import Wrapped, convnet, labelled, linear, quick


@pytest.mark.parametrize("training", [False, True])
def test_wrappers_around_one_backbone(training):
    backbone, x = convnet().train(training), torch.rand(2, 3, 8, 8)
    expected = quick(backbone, x).score
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda _: quick(nn.Sequential(backbone), x).score, range(24)))
    assert all(torch.equal(score, expected) for score in scores)
    assert {part.training for part in backbone.modules()} == {training}
    assert all(weight.requires_grad for weight in backbone.parameters())


def test_a_backbone_in_eval_mode_is_never_switched_on():
    modes = []

    class Noting(nn.Identity):
        def __setattr__(self, name, value):
            modes.append(value) if name == "training" else None
            super().__setattr__(name, value)

    wrapper = nn.Sequential(Noting().eval(), linear())
    modes.clear()
    quick(wrapper, torch.rand(1, 12))
    assert wrapper.training
    assert True not in modes


def test_two_threads_that_each_need_the_others_module_both_finish():
    modules, meeting = (linear(), linear()), threading.Barrier(2, timeout=30)

    def work(place):
        with in_eval_mode(modules[place]):
            meeting.wait()
            with in_eval_mode(modules[1 - place]):
                return [one.training for one in modules]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (0, 1), timeout=60)) == [[False, False]] * 2
    assert all(one.training for one in modules)


def test_a_setting_holds_until_the_last_thread_is_done():
    first_done, second_began, seen = threading.Event(), threading.Event(), set()

    def slow(net, z):
        second_began.set()
        first_done.wait(30)
        seen.add(matmul_precision("mkldnn"))
        return net(z)

    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(1) as pool:
            later = []

            def starting(net, z):
                later.append(later[0] if later else pool.submit(quick, Wrapped(linear(), slow), torch.rand(1, 12)))
                second_began.wait(30)
                return net(z)

            quick(Wrapped(linear(), starting), torch.rand(1, 12))
            first_done.set()
            later[0].result()
        assert (seen, torch.get_float32_matmul_precision()) == ({"ieee"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "measure",
    [
        lambda model, x, y: quick(model, x),
        lambda model, x, y: pyclever.audit(model, x, batches=20, samples=1, steps=3, queries=3),
        lambda model, x, y: pyclever.evaluate(model, x, y, eps=0.1, steps=2, queries=4),
        lambda model, x, y: pyclever.evaluate(pyclever.Defended(model, torch.sqrt), x, y, eps=0.1, attack="fgsm"),
        lambda model, x, y: pyclever.evaluate(
            model, x, y, eps=0.1, attack=pyclever.Attack("universal", data=(1 - x, y))
        ),
    ],
)
def test_another_threads_random_numbers_go_on_as_they_would(measure):
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    drawn, net = [], linear()
    x, y = labelled(net, 2, 12)
    with ThreadPoolExecutor(1) as other:
        other.submit(seed).result()
        measure(Wrapped(net, lambda net, z: drawn.append(other.submit(draw).result()) or net(z)), x, y)
    drawn.append(draw())
    seed()
    assert drawn == [draw() for _ in drawn]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_take_what_another_thread_of_its_parent_holds():
    model, holding, done = linear(), threading.Event(), threading.Event()

    def hold():
        with in_eval_mode(model):
            holding.set()
            done.wait(60)

    holder = threading.Thread(target=hold)
    holder.start()
    holding.wait()
    if (child := os.fork()) == 0:
        with in_eval_mode(model):
            os._exit(0)
    done.set()
    holder.join()
    deadline = time.monotonic() + 30
    while not (ended := os.waitpid(child, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.01)
    if not ended[0]:
        os.kill(child, 9)
    assert ended == (child, 0)
