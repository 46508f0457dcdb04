import copy
import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import TOY, same_weights, toy, trained
from test_plan import PROMPTS, ids

import plan
import train
from costs import Cost, learned
from nanorudder import Planner, generate
from nanorudder.research.flags import PRESETS
from nanorudder.research.parts import Level2, Parts, Zeta
from nanorudder.research.rudder import with_rudder
from nanorudder.research.subgoals import best_chunk, with_subgoal
from nanorudder.training.command import parse
from nanorudder.training.scratch import FullTraining

PARTS = ["--level2", "mean", "--zeta", 4, "--memory", "--rudder"]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A run with every part that takes part in planning."""
    small = ["--layers", 1, "--width", 64, "--context", 32, "--vocab", 2048, "--steps", 150]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("full"))
        run = trained("--wm", 0.1, "--sigreg-z", *PARTS, *small)
        return replace(run, folder=run.folder.resolve())


@pytest.fixture(scope="module")
def task(full):
    return learned(full, "football")


def test_no_preset_is_an_alias(corpus, monkeypatch):
    monkeypatch.setattr("nanorudder.training.frozen.STATES_A_STEP", 500)
    runs = {name: toy(corpus, "--preset", name, "--steps", 3) for name in PRESETS}
    assert len(runs) == 15
    for (a, first), (b, second) in itertools.combinations(runs.items(), 2):
        assert not same_weights(first.model, second.model), (a, b)  # in the weights that both have
    for pair in (("wm1det", "reg1"), ("wm-sobre-dino", "reg1-dino1-lat1o")):
        assert same_weights(*(runs[name].model.encoder for name in pair))
    assert runs["wm-sobre-dino"].origin["imagines"] and not runs["reg1"].origin["imagines"]


@pytest.mark.parametrize("flags", [[*PARTS, "--dino", 1], ["--preset", "wm-sobre-dino"]])
def test_a_variant_resumes_bit_for_bit(corpus, monkeypatch, flags):
    monkeypatch.setattr("nanorudder.training.frozen.STATES_A_STEP", 500)
    whole = toy(corpus, *flags, "--steps", 6)
    toy(corpus, *flags, "--steps", 3)
    assert same_weights(whole.model, trained("--resume", "--steps", 6).model)


@pytest.mark.parametrize("flags", [[*PARTS, "--dino", 1], ["--level2", "scaled", "--sigreg-s"]])
def test_the_loss_reaches_every_weight_of_every_part(corpus, flags):
    flags = [*TOY, "--sigreg-z", "--data", str(corpus), *map(str, flags)]
    training = FullTraining(parse(flags)[0], None)
    for _ in range(3):  # some layers start at zero, and pass no gradient until they have moved
        training.take_step()
    for name, weight in training.model.named_parameters():
        assert "teacher" in name or name.startswith("state.") or weight.grad.any(), name


def test_dinos_teacher_follows_the_encoder(corpus):
    once, later = (toy(corpus, "--dino", 1, "--steps", n).model for n in (1, 9))
    assert not same_weights(once.dino.teacher, later.dino.teacher)
    assert not same_weights(later.dino.teacher[0], later.encoder)


def test_no_part_sees_a_future_token_at_inference(full, task):
    model, results = with_rudder(full, [task]).model, []
    for tokens in torch.tensor([[range(300, 324)], [[*range(300, 316), *range(400, 408)]]]):
        torch.manual_seed(0)
        z = model.state(model.encoder(tokens))
        predicted = model.predictor(z[:, :-1], model.actions_along(tokens)[:, 1:])
        subgoals = best_chunk(full, [task], z[0])
        results.append((z[0], predicted[0], subgoals))
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours[:15], theirs[:15])
        assert not torch.allclose(ours[16:], theirs[16:])


@pytest.mark.parametrize("dropout", [0, 0.5, 1])
def test_zetas_dropout_hides_the_target(dropout):
    zeta, drawn = Zeta(8, 4, dropout), []
    for target in torch.randn(2, 1, 2000, 8):
        torch.manual_seed(0)
        drawn.append(zeta(target * 0, target))
    assert (drawn[0] == drawn[1]).all(-1).float().mean() == pytest.approx(dropout, abs=0.05)


@pytest.mark.parametrize("anchor", [False, True])
def test_only_an_anchor_lets_the_readout_shape_level_2(anchor):
    level2, (z, actions) = Level2(8, "learned"), torch.randn(2, 4, 16, 8)

    def gradient():
        loss = level2.loss(z, actions, Parts(anchor=anchor))
        return torch.autograd.grad(loss, level2.abstract[0].weight)[0]

    before = gradient()
    level2.readout.weight.data *= 2
    assert torch.allclose(before, gradient()) != anchor


@pytest.mark.parametrize("mode", ["energy", "mpc"])
def test_every_part_gives_the_same_text_alone_and_in_a_batch(full, task, mode):
    planner = with_subgoal(Planner(with_rudder(full, [task]), [task], mode=mode), [task])
    alone = [ids(planner, [prompt], seed=i)[0] for i, prompt in enumerate(PROMPTS[:3])]
    assert ids(planner) == alone


def test_each_planning_flag_changes_the_text(full, call):
    flags = ["--run", full.folder, "--task", "football", "--prompt", "We", "--ignore-eos"]
    assert len({call(plan, *flags, *more) for more in ([], ["--subgoal"], ["--rudder"])}) == 3


def test_asking_for_a_part_that_a_run_lacks_gets_one_line(run, corpus, refusal):
    assert "without --level2" in refusal(
        plan, "--run", run.folder, "--task", "football", "--subgoal"
    )
    assert "without --rudder" in refusal(
        plan, "--run", run.folder, "--task", "football", "--rudder"
    )
    toy(corpus, "--preset", "reg1", "--steps", 1)
    assert "need a predictor" in refusal(plan, "--mode", "mpc")


@pytest.mark.parametrize(
    "flags",
    [
        "--sigreg-s",
        "--anchor",
        "--zeta-dropout 0.5",
        "--afterwards",
        "--memory --wm 0",
        "--level2 mean --context 8",
    ],
)
def test_a_part_that_would_do_nothing_is_refused(refusal, flags):
    assert re.search(f"{flags.split()[0]}.* need", refusal(train, *flags.split()))


def test_the_memory_reads_the_whole_text_and_zeta_is_drawn_anew_for_each_token(full, monkeypatch):
    read, imagine_after = [], full.model.imagine_after

    def watched(texts, *rest):
        read.append(texts[0])
        return imagine_after(texts, *rest)

    monkeypatch.setattr(full.model, "imagine_after", watched)
    planner = Planner(full, [learned(full, "football")], drafts=1, real=False)
    [text] = generate(planner, "We went", 40, ignore_eos=True, heal=False)
    assert read[-1] == full.encode("We went") + text.token_ids[:-1]  # more than the context holds
    z, tokens = full.ordinary[0].expand(3, 1, -1), torch.full((3, 1), 7)
    for absent in ("zeta", "memory"):
        with monkeypatch.context() as patch:
            patch.setitem(full.model._modules, absent, None)
            a, b, again = imagine_after([[300, 5], [400, 5], [300, 5]], z, tokens)
        assert torch.allclose(a, again, atol=1e-6) and not torch.allclose(a, b, atol=1e-4)


def test_the_rudder_moves_states_towards_the_task_and_leaves_the_run_as_it_was(full, task):
    planted = replace(full, model=copy.deepcopy(full.model))
    planted.model.encoder.blocks[0].rudder.weight.copy_(torch.eye(64))  # which adds the heading

    def closeness(run):
        return task.closeness(run.model.state(run.read("We went to the shop."))).mean()

    before = closeness(planted)
    assert closeness(with_rudder(planted, [task])) > before + 0.1 and closeness(planted) == before


def test_level_2_plans_the_nearest_chunk_that_it_can_reach_and_the_term_follows_it(full):
    run = replace(full, model=copy.deepcopy(full.model))
    level2 = run.model.level2
    for weight in level2.parameters():
        weight.zero_()
    level2.widen.weight[:8] = torch.eye(8)  # a macro-action sets the first eight channels
    level2.predictor.direct.weight[:, 64:] = torch.eye(64)
    task = Cost("third", lambda z: (z @ run.whitening)[..., 2] + (z @ run.whitening)[..., 20])
    [chunk] = best_chunk(run, [task], run.ordinary[:1])
    assert chunk[2] / chunk.norm() > 0.99 and not best_chunk(run, [task], run.ordinary[:1], 0).any()
    planner = with_subgoal(Planner(run), [task])
    states = run.model.state.z_mean + torch.eye(64) @ run.whitening.inverse()
    drafts = SimpleNamespace(z=run.ordinary[:1])
    assert planner.terms[-1](planner, drafts, None, states[None, None]).argmin() == 2


def test_a_subgoal_counts_beside_a_guardrail_with_a_reply(full, call):
    flags = ["--run", full.folder, "--task", "football", "--prompt", "We", "--subgoal", "--json"]
    assert '"subgoal"' in call(plan, *flags, "--guard", "no-numbers", "--otherwise", "No.")
