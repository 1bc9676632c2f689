"""`load(property=...)`, against Storm's own answers."""

import json
import math

import numpy as np
import pytest
import stormpy
from typer.testing import CliRunner

import mdpkit as mk
from mdpkit.cli.app import app

COURIER = """
mdp
const int N;
const double slip = 0.25;
formula charged = fuel > 0;
module courier
  x : [-1..N] init 0;
  fuel : [0..3] init 3;
  done : bool init false;
  [drive] x >= 0 & x < N & charged -> 1 - slip : (x'=x+1) + slip : (fuel'=fuel-1);
  [jump] x >= 0 & x < N - 1 -> 0.5 : (x'=x+2) + 0.5 : (x'=-1);
  [fill] x >= 0 & fuel < 2 -> 0.5 : (fuel'=3) + 0.5 : (x'=0);
  [rest] x = 1 -> true;
  [sign] x = N -> (done'=true);
  [back] done -> (x'=0);
endmodule
label "there" = x = N;
label "ditch" = x = -1;
label "low" = fuel * 0.5 < 0.75;
rewards "cost"
  [drive] true : 2;
  [fill] true : 3;
  [jump] true : 1;
endrewards
rewards "wear"
  fuel < 3 : 1;
endrewards
"""
ANSWERED = [
    'Pmax=? [F "there"]',
    'Pmin=? [F "there" | "ditch"]',
    "Pmax=? [F x = N - 1 & !charged]",
    'Pmax=? [!"low" U "there"]',
    'Pmin=? [x != 1 U "ditch" | x = 1]',
    'Pmax=? [F<=N "there"]',
    'Pmax=? [fuel > 2 U<N + 1 "there"]',
    'Pmax=? [F<=0 "there"]',
    "Pmax=? [F x = 0]",
    'R{"cost"}min=? [F "there"]',
    'R{"cost"}min=? [F "there" | "ditch"]',
    'R{"cost"}min=? [F "ditch" & done]',
    'R{"cost"}max=? [F "there" | "ditch"]',
    'R{"wear"}max=? [F x > 0 | "ditch"]',
    'R{"wear"}min=? [F done]',
    'R{"cost"}max=? [C<=7]',
    'R{"wear"}max=? [C]',
    'R{"cost"}min=? [C]',
    'Tmin=? [F "there"]',
    'Pmax=? [F<=6 "there" & !"low"]',
    'Pmax=? [!("low" | "ditch") & x != 1 U<=4 !"low" & "there"]',
    "Pmax=? [F<=3 x / slip >= 16]",
    "Pmax=? [F<=1 mod(x, 2) = 1 & x < 0]",
    'Pmax=? [F x / 0.3 > 16 & !"low"]',
]


@pytest.fixture(scope="module")
def courier(tmp_path_factory):
    (path := tmp_path_factory.mktemp("storm") / "courier.prism").write_text(COURIER)
    return path


def storms(path, text):
    program = stormpy.parse_prism_program(path)
    program, (stated,) = stormpy.instantiate_constants(program, {"N": 5}, stormpy.parse_properties(text, program))
    model = stormpy.build_model(program, [stated])
    environment = stormpy.Environment()
    environment.solver().force_soundness = True
    return float(stormpy.model_checking(model, stated, environment=environment)[model.initial_states[0]])


def load(path, text, **options):
    return mk.load(path, property=text, constants={"N": 5}, **options)


@pytest.mark.parametrize("text", ANSWERED)
def test_the_answer_is_storm_s_and_survives_saving(courier, text, tmp_path):
    solution = mk.solve(mdp := load(courier, text))
    assert solution.start_value == pytest.approx(storms(courier, text), rel=3e-6)
    assert mk.evaluate(mdp, solution).start_value == pytest.approx(solution.start_value)
    mk.save(mdp, tmp_path / "model.npz")
    assert mk.solve(mk.load(tmp_path / "model.npz")).start_value == solution.start_value


@pytest.mark.parametrize("text", [ANSWERED[3], ANSWERED[5], ANSWERED[9], ANSWERED[14], ANSWERED[15], ANSWERED[18]])
def test_a_jani_file_s_own_property(courier, text, tmp_path):
    program = stormpy.parse_prism_program(courier)
    model, properties = program.to_jani(stormpy.parse_properties(f'"mine": {text}', program))
    stormpy.io.export_jani_to_file(path := tmp_path / "courier.jani", model, properties)
    assert mk.solve(load(path, "mine")).start_value == pytest.approx(storms(courier, text), rel=3e-6)
    assert mk.solve(load(path, "Pmax=? [F x = 2]")).start_value == 1
    with pytest.raises(mk.ModelError, match=r"It has no property 'yours'. Its properties are: mine"):
        load(path, "yours")


def test_a_listed_model_takes_labels(courier, tmp_path):
    program = stormpy.instantiate_constants(stormpy.parse_prism_program(courier), {"N": 5})[0]
    stormpy.io.export_to_drn(stormpy.build_model(program), path := tmp_path / "courier.drn")
    for text in (ANSWERED[3], ANSWERED[10]):
        assert mk.solve(mk.load(path, property=text)).start_value == pytest.approx(storms(courier, text), rel=3e-6)


@pytest.mark.parametrize("text", ['Pmax=? [F "there" | "ditch"]', 'Pmax=? [F<=4 "there"]', 'Pmax=? [!"there" U done]'])
def test_no_state_beyond_the_target_is_built(courier, text):
    assert not mk.solve(load(courier, text)).to_frame()["done"].sum()


@pytest.mark.parametrize("dead_end", [0, 1])
def test_missing_the_target_costs_infinity(tmp_path, dead_end):
    (path := tmp_path / "gamble.nm").write_text(
        "mdp module m s : [0..2]; [safe] s=0 -> (s'=1); [risk] s=0 -> 0.5 : (s'=1) + 0.5 : (s'=2); endmodule "
        f'label "goal" = s=1; rewards [safe] true : 5; [risk] true : 1; s=2 : {dead_end}; endrewards'
    )
    solution = mk.solve(mk.load(path, property='Rmin=? [F "goal"]'))
    assert solution.value.tolist() == [pytest.approx(5), 0, math.inf]
    printed = CliRunner().invoke(app, ["solve", str(path), "--property", 'Rmax=? [F "goal"]']).output
    assert "may never reach a terminal state\nStart   value inf" in printed
    record = json.loads(CliRunner().invoke(app, ["solve", str(path), "--property", "Rmin=? [F s=1]", "--json"]).output)
    assert record["lower"][2] == record["value"][2] == record["upper"][2] == "inf"


@pytest.mark.parametrize("bound", ["", "<=9"])
def test_a_small_probability_is_printed_with_its_digits(tmp_path, bound):
    (path := tmp_path / "rare.pm").write_text(
        "dtmc module m s : [0..6]; [] s<5 -> 0.0012345 : (s'=s+1) + 0.9987655 : (s'=6); endmodule"
    )
    printed = CliRunner().invoke(app, ["solve", str(path), "--property", f"P=? [F{bound} s=5]"]).output
    assert f"Start   value {0.0012345**5:.5e}" in printed
    assert f"{0.0012345**4:.5e}" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Pmax=? [G "low"]', r"has G \(always\)"),
        ('Pmax=? [X "low"]', r"has X \(next\)"),
        ('Pmax=? [F G "low"]', "nested"),
        ('Pmax=? [F "low" & P>0.5 [F done]]', "nested"),
        ('Pmax=? [(F "low") U done]', "nested"),
        ('P>=1 [F "low"]', "a threshold"),
        ('Pmax=? [F[2,3] "low"]', "a lower bound"),
        ('Pmax=? [F{"cost"}<=3 "low"]', "a bound on a reward"),
        ('Pmax=? [F<0 "low"]', "the bound <0"),
        ('Pmax=? [F<=fuel "low"]', "the bound <=fuel"),
        ("Pmax=? [F there]", "a label goes in double quotes"),
        ('R{"cost"}max=? [LRA]', "a long-run average"),
        ('R{"cost"}max=? [I=3]', "instantaneous"),
        ('multi(Pmax=? [F done], Pmax=? [F "low"])', "several objectives"),
        ('filter(max, Pmax=? [F done], "low")', "a filter"),
        ("P=? [F done]", "Pmin=. or Pmax=."),
        ("Rmin=? [F done]", "several reward structures. Name one of cost, wear"),
        ('R{"time"}min=? [F done]', "no reward structure 'time'"),
        ('Pmax=? [F "home"]', "label 'home', which the model lacks"),
        ("Pmax=? [F y = 1]", "cannot read the property"),
        ("", "cannot read the property"),
    ],
)
def test_anything_else_is_refused_by_name(courier, text, message):
    with pytest.raises(mk.ModelError, match=message):
        load(courier, text)


@pytest.mark.parametrize("option", [{"discount": 0.9}, {"terminal": "there"}, {"costs": "cost"}])
def test_a_property_leaves_no_room_for_other_terms(courier, option):
    with pytest.raises(mk.ModelError, match=f"{next(iter(option))}= does not apply"):
        load(courier, ANSWERED[0], **option)


def test_variables_of_any_range_become_the_state(tmp_path):
    (path := tmp_path / "wide.pm").write_text(
        "dtmc module m a : [-200..127] init -200; b : [0..4000000000000] init 4000000000000; c : [0..127] init 127;"
        "[] a<0 -> (a'=127) & (b'=1) & (c'=0); endmodule"
    )
    states = mk.load(path, property="T=? [F a>0]").states
    np.testing.assert_array_equal(states, [[-200, 4 * 10**12, 127], [127, 1, 0]])


@pytest.mark.parametrize("header", ["2 2\n", "2 2 2\r\n", "# Transitions (MDP)\n2 2 2\n"])
def test_prism_s_own_explicit_format_is_named(tmp_path, header):
    (path := tmp_path / "model.tra").write_text(f"{header}0 0 1 1\n1 0 1 1\n")
    with pytest.raises(mk.ModelError, match="PRISM's explicit format"):
        mk.load(path, discount=1)
