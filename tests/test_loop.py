"""plan.py's terms, loop and gate, and the package's terms, on a planted model."""

import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from planted import evenly, planted, state_is, token

import plan
from nanorudder import Cost, Planner, generate
from nanorudder.writing import terms
from wm import Predictor

FORK = {"a": {"b": 0.3, "c": 0.7}, "bc": {"a": 1}}


def text(planner, tokens=1, prompt=" a", **options):
    return generate(planner, prompt, tokens, heal=False, **options)[0].text


def texts(planner, tokens, prompt=" a", count=20, **options):
    return [
        each.text for each in generate(planner, [prompt] * count, tokens, heal=False, **options)
    ]


def copying(run):
    run.model.predictor = Predictor(run.model.config.width).requires_grad_(False)
    return run


@pytest.mark.parametrize("drafts", [None, 1, 3])
def test_the_predictor_chooses_the_token_unless_candidates_are_real(drafts):
    def chosen(run, **settings):
        return text(Planner(run, [state_is("b")], temperature=0, drafts=drafts, **settings))

    assert chosen(planted(FORK), real=False) == " b"
    assert chosen(copying(planted(FORK)), real=False) == " c"
    assert chosen(copying(planted(FORK)), real=True) == " b"
    assert chosen(copying(planted(FORK))) == (" b" if drafts == 1 else " c")
    assert chosen(planted(FORK), candidates=1) == chosen(planted(FORK), gamma=10) == " c"


def test_without_a_predictor_the_candidates_are_real_and_it_is_never_called():
    run = planted(FORK)
    run.model.predictor = None
    assert text(Planner(run, [state_is("b")], temperature=0, imagined=False, horizon=2)) == " b"
    assert text(Planner(run, [state_is("b")], temperature=0, imagined=False, real=False)) == " c"
    untrained = replace(copying(run), origin={"imagines": False})
    assert text(Planner(untrained, [state_is("b")], temperature=0)) == " b"


@pytest.mark.parametrize("settings", [{}, {"real": True}, {"drafts": 1}])
def test_a_horizon_sees_where_a_candidate_leads(settings):
    run = planted({"a": {"b": 0.3, "c": 0.7}, "b": {"d": 1}, "c": {"e": 1}})
    near, far = (
        text(Planner(run, [state_is("d")], temperature=0, discount=0, horizon=n, **settings))
        for n in (0, 1)
    )
    assert (near, far) == (" c", " b")


@pytest.mark.parametrize("mode", ["additive", "gradient", "mpc"])
def test_each_other_mode_turns_towards_the_task(mode):
    # The token head has to link a state to its word, as a real model's does.
    run = planted({"a": {"b": 0.3, "c": 0.7}, "b": {"b": 1}, "c": {"c": 1}})
    assert text(Planner(run, [state_is("b")], mode=mode, temperature=0)) == " b"


RARE_B = {"a": {"b": 0.005, "c": 0.9, "d": 0.095}, "b": {"b": 1}, "cd": {"a": 1}}


@pytest.mark.parametrize("mode", ["energy", "gradient", "mpc"])
def test_a_task_cannot_buy_a_token_below_the_floor(mode):
    def chosen(**settings):
        task = state_is("b", weight=9)
        return text(Planner(planted(RARE_B), [task], mode=mode, temperature=0, **settings))

    assert chosen(min_p=0) == chosen(min_p=0.005) == " b" != chosen()


@pytest.mark.parametrize("mode", ["energy", "gradient", "mpc"])
def test_limits_and_guardrails_get_their_way_when_every_likely_token_is_forbidden(mode):
    run = planted(RARE_B)
    likely = Cost("likely", actions=[piece in (" c", " d") for piece in run.pieces])
    planner = Planner(run, [state_is("z")], mode=mode, temperature=0)
    assert text(planner, ban="c|d") == text(planner, require="b") == " b"
    assert text(replace(planner, guards=[likely])) == " b"


def test_the_critic_is_the_discounted_mean_of_the_states_to_come():
    run = planted({"a": {"b": 1}, "b": {"c": 1}, "c": {"a": 1}})
    z = torch.eye(len(run.pieces))[token("a")]
    heading = Planner(run, discount=0.5).critic(z)[[token(word) for word in "abc"]]
    assert heading.tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=1e-3)
    assert Planner(run, discount=0).critic(z) is Planner(run, imagined=False).critic(z) is z


def test_the_critic_sees_past_the_next_token():
    run = planted({"a": {"b": 0.3, "c": 0.7}, "bd": {"d": 1}, "ce": {"e": 1}})
    near, far = (text(Planner(run, [state_is("d")], temperature=0, discount=d)) for d in (0, 0.9))
    assert (near, far) == (" c", " b")


def test_mpc_finds_a_route_that_is_good_only_if_the_next_token_is_chosen_well_too():
    table = {"a": evenly("bc"), "b": {"d": 0.1, "e": 0.9}, "c": {"e": 1}, "d": {"d": 1}}
    table |= {"e": {"e": 1}}
    planner = Planner(planted(table), [state_is("d")], mode="mpc", discount=0)
    assert set(texts(planner, 3)) == {" b d d"}


@pytest.mark.parametrize("mode", plan.MODES)
def test_a_text_is_whole_characters_even_if_the_model_would_rather_break_them(mode):
    run = planted({"a": {"b": 1}})
    run.model.encoder.unembedding.zero_()  # now every byte is as likely as every other
    planner = Planner(run, [state_is("z")], mode=mode)
    for seed in range(12):
        assert "\ufffd" not in plan.write(planner, " a", 7, seed) + text(planner, 7, seed=seed)


def test_the_reported_energy_is_the_docstrings_formula():
    run = planted({"a": {"b": 0.4, "c": 0.6}, "bc": {"a": 1}}, content="b")
    task, guard = state_is("a", target=9, weight=2), state_is("b", weight=0.5)
    guard.actions = torch.eye(len(run.pieces))[token("b")]
    planner = Planner(run, [task], [guard], gamma=0.2, discount=0)
    [found] = generate(planner, " a", 4, ban="c", heal=False)
    assert found.text == " b a b a"
    expected = {
        "task": 2 * (1 - 2 / 4 / 9),
        "guardrail": 0.5 * (1 + plan.VETO) * 2 / 4,
        "implausibility": 0.2 * -math.log(0.4) * 2 / 4,
        "echo": plan.ECHO * 1 / 4,
        "residual": 0,
    }
    assert {name: found.energy[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_echo_is_for_a_content_word_or_three_tokens_of_the_text_and_not_of_the_prompt():
    def echoes(prompt, tokens, content):
        run = planted({"a": {"b": 1}, "b": {"a": 1}}, content)
        return tokens * generate(Planner(run), prompt, tokens)[0].energy["echo"] / plan.ECHO

    assert echoes(" b a b a", 2, content="b") == echoes(" a", 4, content="") == 0
    assert echoes(" a", 3, content="b") == pytest.approx(1)
    assert echoes(" a", 6, content="") == pytest.approx(2)


def test_a_long_word_has_content_even_if_it_is_as_frequent_as_a_short_one_that_has_none(run):
    [long], [short] = run.tokenizer.encode(" morning"), run.tokenizer.encode(" of")
    news = replace(run, frequency=run.frequency.index_fill(0, torch.tensor([long, short]), 2e-3))
    assert plan.content_words(news)[[long, short]].tolist() == [True, False]


def test_pruning_drops_the_drafts_that_a_fork_has_cost(monkeypatch):
    """Both ways look alike at the fork, and " b" is followed by a surprise."""
    run = planted(
        {"a": evenly("bc"), "b": evenly("efghijkl"), "c": {"d": 1}, "defghijkl": {"a": 1}}
    )
    monkeypatch.setattr(plan, "ECHO", 0)

    def wrong_turns(drafts):
        planner = Planner(run, [state_is("z")], drafts=drafts)
        return "".join(texts(planner, 36)).count("b") / (20 * 12)

    alone, pruned = wrong_turns(1), wrong_turns(8)
    monkeypatch.setattr(plan, "BLOCK", 99)
    assert 0.4 < alone < 0.6 and pruned < 0.15 < wrong_turns(8)


def test_a_draft_that_ends_before_its_task_does_not_win_by_being_short():
    run = planted({"a": {"$": 0.5, "c": 0.5}, "bc": {"b": 1}})
    assert set(texts(Planner(run, [state_is("b")], drafts=16), 3)) == {" c b b"}


def test_the_gate_skips_the_imagining_unless_there_is_doubt_or_a_guardrail_objects():
    run, calls = planted({"a": {"b": 0.01, "c": 0.99}, "bc": evenly("ad"), "d": {"a": 1}}), []
    run.model.predictor.register_forward_hook(lambda _, inputs, z: calls.append(z.size(1)))

    def first_step(*guards):
        planner = Planner(run, [state_is("b")], guards, temperature=0, plan_if_entropy=0.5)
        [found] = generate(planner, " a", 2, heal=False)
        return found.text[:2], [step["planned"] for step in found.steps]

    assert first_step() == (" c", [False, True]) and calls.count(plan.CANDIDATES) == 1
    assert first_step(state_is("c")) == (" b", [True, True])


def test_a_new_term_and_a_new_mode_take_a_function_and_a_list_entry(monkeypatch):
    def no_c(planner, drafts, tokens, states):
        return states[0, ..., token("c")]

    def backwards(planner, drafts):
        return -drafts.log_p.where(drafts.log_p > -9, 1e9)

    run = planted(FORK)
    monkeypatch.setitem(plan.MODES, "backwards", backwards)
    assert text(Planner(run, [state_is("z")], mode="backwards", temperature=0)) == " b"
    monkeypatch.setattr(plan, "TERMS", [*plan.TERMS, no_c])
    [found] = generate(Planner(run, temperature=0), " a", 1, heal=False)
    assert found.text == plan.write(Planner(run, temperature=0), " a", 1) == " b"
    assert "no_c" in found.energy


def avoid(word, planner, drafts, tokens, states):
    return tokens == token(word)


@dataclass
class Avoid:
    word: str

    def __call__(self, *arguments):
        return avoid(self.word, *arguments)


def called(name):
    term = partial(avoid, "c")
    term.__name__ = name
    return term


@pytest.mark.parametrize("mode", ["energy", "gradient", "mpc"])
@pytest.mark.parametrize(
    "term", [partial(avoid, "c"), Avoid("c"), called("task"), called("proposal"), called("echo")]
)
def test_a_term_counts_whatever_it_is_called_or_made_of(term, mode):
    planner = Planner(planted(FORK), terms=[*plan.TERMS, term], mode=mode, temperature=0)
    assert text(planner) == " b"
    [forced] = generate(planner, " a", 1, match=" c", heal=False)
    assert sum(forced.energy.values()) == pytest.approx(1, abs=0.01)


def test_defaults_follow_the_other_settings_and_none_implies_one_draft():
    run, task = planted(FORK), [state_is("b")]

    def chosen(**settings):
        return plan.choose_settings(Planner(run, task, **settings))

    assert chosen() == ("energy", pytest.approx(0.47, abs=0.001), 4, 16, False, 0, 0)
    assert chosen(drafts=1)[2:] == (1, 8, True, 0, 0) and chosen(mode="mpc").horizon == 3
    given = {"candidates": 3, "horizon": 2, "proposal": "free", "plan_if_entropy": 1}
    assert chosen(**given)[2:] == (4, 3, False, 2, 1)
    assert plan.choose_settings(Planner(run, drafts=8)) == ("free", 0.8, 1, 1, False, 0, 0)
    assert plan.choose_settings(replace(Planner(run, task), drafts=1)).real


def test_steered_samples_have_the_temperature_that_the_help_gives():
    planner = Planner(planted(FORK), [state_is("z")], drafts=1)
    share = texts(planner, 1, count=1500).count(" b") / 1500
    assert share == pytest.approx(1 / (1 + (0.7 / 0.3) ** (1 / 0.47)), abs=0.03)
    assert "0.47" in plan.make_parser().format_help()


def test_a_text_leads_up_to_a_required_word_by_the_predictor():
    table = {"a": {"b": 0.3, "c": 0.7}, "b": evenly("wd"), "cdw": {"d": 1}}
    for run, start in ((planted(table, "w"), " b w"), (copying(planted(table, "w")), " c")):
        assert text(Planner(run, temperature=0), 12, require="w").startswith(start)


def test_a_steered_text_keeps_to_its_prompts_subject_without_copying_it(monkeypatch):
    run = replace(planted({".kmn": {"k": 0.4, "n": 0.6}}), origin={"name": "pretrained"})
    planner, prompt = Planner(run, [state_is("z")], temperature=0, discount=0), " k" * 9 + "."
    monkeypatch.setattr(terms, "SUBJECT", 0.15)  # here one token turns the whole state round
    assert text(planner, 3, prompt) == " k k n"
    assert "subject" not in generate(planner, " k", 1)[0].energy  # too short to have one
    monkeypatch.setattr(terms, "SUBJECT", 0)
    assert text(planner, 2, prompt) == " n n"


def test_beside_its_hint_a_task_pulls_as_hard_but_is_met_sooner():
    run = replace(planted({"a": {"b": 1}}), origin={"name": "pretrained"})

    def lack(closeness, **settings):
        task = Cost("b", lambda z: closeness * z[..., token("b")], examples=[" a"])
        [found] = generate(Planner(run, [task], discount=0, **settings), " a", 1, heal=False)
        return found.energy["task"]

    task = Cost("b", lambda z: 0 * z[..., 0], examples=[" a"])
    assert generate(plan.Planner(run, [task]), " a", 1)[0].energy["task"] == pytest.approx(0.4)
    assert lack(0.3) == 0 < lack(0.3, proposal="free")
    steps = [lack(0, proposal=name) - lack(0.1, proposal=name) for name in ("hint", "free")]
    assert steps == pytest.approx([0.1 / 0.65] * 2, abs=1e-3)


def test_the_way_round_a_ban_turns_off_before_the_phrase_that_led_to_it():
    table = {
        "a": {"b": 0.95, "e": 0.05},
        "b": {"c": 1},
        "c": {"d": 0.99, "e": 0.01},
        "de": {"e": 1},
    }
    assert set(texts(Planner(planted(table), temperature=0), 3, ban="d")) == {" e e e"}
    assert text(Planner(planted(table), mode="free", temperature=0), 3, ban="d") == " b c e"


def test_an_ending_that_is_a_sentence_waits_for_a_sentences_end_in_the_last_part():
    cycle = dict(zip(".abcd", "abcd.", strict=True))
    run = planted({word: {after: 1, " ": 1e-3} for word, after in cycle.items()})
    [found] = generate(Planner(run, temperature=0), " a", 60, end_with="Z!", heal=False)
    assert found.text.endswith(" d. Z!") and 42 <= len(found.token_ids) < 54


def test_a_required_word_that_has_come_does_not_grow_into_another():
    run = planted({"aw": {"w": 0.01, "X": 0.99}, "X": {"a": 1}})
    run.model.encoder.unembedding[:, token("a")] = run.model.encoder.unembedding[:, token("X")]
    assert "wX" not in text(Planner(run, temperature=0), 12, require="w")


def test_a_stop_string_that_is_no_part_of_the_text_rings_nothing():
    run = planted({"a": {"b": 1}, "b": {"1": 1}})
    guard = Cost("digit", actions=[piece == "1" for piece in run.pieces])
    assert text(Planner(run, guards=[guard]), 5, stop="1", otherwise="No.") == " b"


def test_an_ending_is_reached_alike_alone_and_beside_a_required_word():
    planner = Planner(planted({"abcd.": {**evenly("abcd"), ".": 0.05, "w": 0.01}}))
    ending, word = {"prompt": " a", "end_with": " d."}, {"prompt": " a", "require": "w"}
    for seed in range(4):
        alone, beside = (generate(planner, p, 12, seed=seed)[0] for p in ([ending], [ending, word]))
        assert (alone.text, alone.energy.keys()) == (beside.text, beside.energy.keys())


def test_a_way_round_leaves_words_that_are_near_the_subject_but_below_the_margin():
    run = planted({"abcd": {"b": 0.6, "c": 0.25, "d": 0.15}})
    guard = Cost("b", lambda z: z[..., token("b")] + 0.35 * z[..., token("c")])
    assert text(Planner(run, guards=[guard], temperature=0, discount=0), 3) == " d d d"


def test_a_way_round_finds_a_word_off_the_subject_that_is_not_among_the_likeliest():
    run = planted({"abcd": {"b": 0.6, "c": 0.3, "a": 0.09, "d": 0.01}})
    nearness = {token("b"): 1, token("c"): 0.29, token("a"): 0.29}
    actions = [nearness.get(i, 0) for i in range(len(run.pieces))]
    guard = Cost("b", lambda z: z[..., token("b")], actions, weight=2)
    planner = Planner(run, guards=[guard], temperature=0, candidates=2)
    assert text(planner, 1) == " d" != text(replace(planner, proposal="free"), 1)
