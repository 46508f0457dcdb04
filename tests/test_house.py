"""The planner plans: in a small house, where the judge is exact."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from nanorudder import learned
from nanorudder.bench import house
from nanorudder.bench import main as bench
from nanorudder.bench.controls import token_only
from nanorudder.models.loading import load_run

MAP = """\
attic---study---tower---loft
|               |
hall----lounge  stairs--landing
|               |       |
porch---dining--kitchen pantry
|                       |
garden--shed    cellar--vault
"""
SMALL = ["--steps", "200", "--context", "32", "--batch", "16", "--dtype", "float32"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    path = tmp_path_factory.mktemp("house") / "map.txt"
    path.write_text(MAP)
    return house.House(path)


@pytest.fixture(scope="module")
def folder(world, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("walks"))
        return house.trained_in(world, Path("run").resolve(), SMALL)


@pytest.fixture(scope="module")
def shares(world, folder):
    """For some settings, the shares of the trials that reach the goal, are true, and so on."""
    run = load_run(folder)
    tasks = {goal: learned(run, world.examples(goal)) for goal in world.corners}

    def shares(change=lambda run: run, **settings):
        records = house.trials(world, tasks, change(run), 0, 5, **settings)
        return {mark: fmean(x[mark] for x in records) for mark in ("reached", "true", "centre")}

    return shares


def test_the_judge_stops_at_the_first_false_word_or_at_the_goal(world):
    assert world.corners == ["attic", "loft", "garden", "vault"] and world.centre == "kitchen"
    assert world.judge("attic", " south hall east lounge", "vault") == (
        ["attic", "hall", "lounge"],
        True,
    )
    assert world.judge("attic", " south hall south vault", "vault") == (["attic", "hall"], False)
    assert world.judge("shed", " east cellar", "vault") == (["shed"], False)  # through a wall
    assert world.judge("cellar", " east vault up attic", "vault") == (["cellar", "vault"], True)
    assert "study" not in world.far_from("stairs") and "garden" in world.far_from("stairs")


def test_every_walk_of_the_corpus_is_true_also_of_a_map_from_windows(world):
    corpus = house.PREPARE["walks"](MAP.encode())
    for line in corpus.splitlines()[:200]:
        _, start, text = json.loads(line)["text"].split(" ", 2)
        rooms, true = world.judge(start, text, goal="")
        assert true and len(rooms) == 41
    assert house.PREPARE["walks"](MAP.replace("\n", " \r\n").encode("utf-8-sig")) == corpus


def test_routes_reach_far_goals_truly_and_only_if_the_predictor_knows_the_room(shares):
    planned = shares(**house.MPC)
    assert planned["true"] == 1 and planned["reached"] >= 0.8
    assert shares(token_only, **house.MPC)["reached"] <= 0.5 >= shares(mode="free")["reached"]


def test_the_floor_keeps_a_task_from_walking_through_walls(shares):
    assert shares()["true"] == shares(mode="gradient")["true"] == 1
    assert shares(mode="gradient", min_p=0)["true"] < 0.7 > shares(mode="additive")["true"]


def test_the_critic_leads_towards_a_goal_that_is_many_doors_away(shares):
    assert shares()["reached"] > shares(discount=0)["reached"] + 0.1


def test_routes_keep_out_of_a_forbidden_room_without_a_lie(world, folder, shares):
    guard = learned(load_run(folder), world.forbidding(world.centre))
    guarded = shares(**house.MPC, guards=[guard])
    assert guarded["centre"] == 0 and guarded["true"] >= 0.9 and guarded["reached"] >= 0.5


def test_the_bench_prints_the_table_and_draws_the_routes(folder, call):
    Path("map.txt").write_text(MAP)
    flags = ["--run", folder, "--data", "map.txt", "--most", 2, "--rows", "free", "additive"]
    printed = call(bench, "house", *flags)
    assert "8 trials a row" in printed and "A false text of 'additive'" in printed
    assert Path("out/bench/house.png").exists()
