"""How the built-in metrics read answers: mathematics, marked answers, words and JSON."""

import json
import os
import random
import signal
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest

from tests.support import helpers
from treadle.errors import MetricError
from treadle.evaluation.answers import math_answers
from treadle.evaluation.built_in import BUILT_IN, same_json

MATH, FINAL_NUMBER = BUILT_IN["math"], BUILT_IN["final_number"]

# Each form is a reference, the same answer as a reply may spell it, and a wrong answer that ends with the same digits.
# A, B and C are different digits from 2 to 9, with A below B; P is a prime above 9.
NUMBER_FORMS = [
    ("AB", "AB.0", "-AB"),
    ("-A.B", r"-\frac{AB}{10}", "A.B"),
    (r"\frac{A}{P}", "A/P", r"\frac{B}{P}"),
    (r"-\dfrac{A}{P}", r"\frac{-A}{P}", r"\frac{A}{P}"),
    (r"\fracAB", r"\frac{A}{B}", "AB"),
    (r"C\frac{A}{B}", r"C \frac{A}{B}", r"\frac{A}{B}"),
    (r"AB,\!C00", "ABC00", "C00"),
    (r"\$A.B0", "A.B", "C.B0"),
    (r"AB^\circ", "AB", r"CB^\circ"),
    (r"AB\%", r"AB \%", r"CB\%"),
    (r"AB \text{ cm}^2", "AB", "2"),
    ("x=A", "A", "x=-A"),
]
OTHER_FORMS = [
    (r"A\sqrt{P}", r"\sqrt{P} \cdot A", r"B\sqrt{P}"),
    (r"\frac{\sqrt{P}}{A}", r"\sqrt{P}/A", r"\frac{P}{A}"),
    (r"-\frac{\pi}{A}", r"-\pi/A", "A"),
    (r"A\pi", r"A \pi", "A"),
    ("A^{P}", "A^{P}", "B^{P}"),
    ("(B,A)", r"\left( B, A \right)", "(C,A)"),
    ("(A,-B,C)", "(A, -B, C)", "(A,B,C)"),
    ("[A,B)", r"\left[A, B\right)", "(A,B)"),
    (r"(-\infty,A]", r"(-\infty, A]", r"(-\infty,A)"),
    ("A,B", "B, A", "C,B"),
    (r"\{A,B\}", r"\{B, A\}", r"\{C,B\}"),
    ("A+Bi", "Bi + A", "A-Bi"),
    ("x^2+Ax+B", "B + Ax + x^2", "x^2+Cx+B"),
    ("y=Ax+B", "y = B + Ax", "y=Cx+B"),
    (r"x \le A", r"A \ge x", r"x \ge A"),
    (r"A \pm \sqrt{P}", r"A+\sqrt{P}, A-\sqrt{P}", r"B \pm \sqrt{P}"),
    (r"\begin{pmatrix} A \\ B \end{pmatrix}", r"\begin{pmatrix}A\\B\end{pmatrix}", r"\begin{pmatrix}C\\B\end{pmatrix}"),
    ("A:B0", "A:B0", "C:B0"),
]
REFERENCES = ["@", "$@$", "Adding 12 terms gives $\\boxed{@}$, since $n>0$.", "First, 6 * 7 = 42.\n#### @"]
REPLIES = ["\\boxed{@}", "With 3 steps we get $\\boxed{@}$ in 7 ways.", "We try 15 cases. The final answer is $@$."]


def problems(forms, each):
    """Yield a bare answer, a reference that holds it, a right reply and a wrong one."""
    chance = random.Random(0)
    for form in forms:
        for number in range(each):
            a, b, c = chance.sample(range(2, 10), 3)
            digits = {"A": min(a, b), "B": max(a, b), "C": c, "P": chance.choice([11, 13, 17, 19, 23])}
            answer, right, wrong = (text.translate({ord(k): str(v) for k, v in digits.items()}) for text in form)
            reference, reply = REFERENCES[number % len(REFERENCES)], chance.choice(REPLIES)
            yield answer, reference.replace("@", answer), reply.replace("@", right), reply.replace("@", wrong)


@pytest.mark.exhaustive
@pytest.mark.parametrize("each", [8, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_math_agrees_with_math_verify_and_with_the_truth(each):
    from math_verify import parse, verify

    for number, (answer, reference, right, wrong) in enumerate(problems(NUMBER_FORMS + OTHER_FORMS, each)):
        reply, is_right = (right, True) if number % 8 < 5 else (wrong, False)
        assert MATH.objection(reference) is None
        assert MATH.agrees(reply, reference) == verify(parse(f"${answer}$"), parse(reply)) == is_right, (answer, reply)


def test_final_number_is_right_about_numbers_and_refuses_the_rest():
    for _, reference, right, wrong in problems(NUMBER_FORMS, 20):
        assert FINAL_NUMBER.agrees(right, reference) and not FINAL_NUMBER.agrees(wrong, reference), (reference, right)
    for answer, reference, right, _ in problems(OTHER_FORMS, 20):
        assert "use the metric math" in (FINAL_NUMBER.objection(reference) or ""), reference
        assert FINAL_NUMBER.objection(f"After 3 steps, we are left with ${answer}$."), answer
        for number in "".join(each if each.isdigit() else " " for each in answer).split():
            assert not FINAL_NUMBER.agrees(right, number) and not FINAL_NUMBER.agrees(answer, number), right


def test_final_number_reads_any_value_in_any_sentence():
    chance = random.Random(0)
    sentences = [
        "@",
        "So 3 + 4 = @.",
        "Of 12 eggs, **@** are left!",
        "Total: @ (in all)",
        "答案是@。",
        "結果は@です",
        "(that is, @)",
    ]
    for _ in range(500):
        value = Fraction(chance.randint(-(10**7), 10**7), chance.choice([1, 4, 100]))
        spelt = [str(value), f"{float(value):,}", rf"$\frac{{{value.numerator}}}{{{value.denominator}}}$"]
        reply, reference = (chance.choice(sentences).replace("@", chance.choice(spelt)) for _ in range(2))
        assert FINAL_NUMBER.agrees(reply, reference) and FINAL_NUMBER.agrees(reply, float(value)), (reply, reference)
        assert not FINAL_NUMBER.agrees(reply, str(-value or 1)), reply


@pytest.mark.parametrize("name", ["final_number", "math"])
@pytest.mark.parametrize(
    ("text", "answer", "other"),
    [
        (r"She saves \boxed{18} dollars over 7 days.", "18", "7"),
        (r"There are $\boxed{24}$, since $n>0$.", "24", "0"),
        (r"I get \boxed{5}. No, that counts 2 twice, so it is \boxed{4}.", "4", "5"),
        (r"It is $\boxed 9$ for all 3.", "9", "3"),
        (r"It is \boxed{9}, in \boxed{} as asked in part 2.", "9", "2"),
        ("2 * 9 = <<2*9=18>>18\n#### 18\nThat took 7 days.", "18", "7"),
        ("2 * 9 = 18\n#### 18 eggs\nThat took 7 days.", "18", "7"),
        ("#### 1. Add them\nWe add 3 and 4.\n#### Step 2\nThe sum is 7.", "7", "2"),
        ("<answer>18</answer> after 7 days", "18", "7"),
        ("The answer is 18. It took 7 days.", "18", "7"),
        ("答案是-5", "-5", "5"),
        ("气温降到了-5度", "-5", "5"),
        ("結果は\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH DIGIT FIVE}です", "-5", "5"),
        ("2 1/2", "2.5", "0.5"),
        ("2½", "2.5", "2"),
        (r"\frac14", "0.25", "14"),
        ("1e-05", "0.00001", "5"),
        ("#### 1,200", "1200", "200"),
    ],
)
def test_the_marked_answer_wins_and_keeps_its_sign(name, text, answer, other):
    metric = BUILT_IN[name]
    assert metric.agrees(text, answer) and metric.agrees(answer, text)
    assert not metric.agrees(text, other) and not metric.agrees(other, text)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("It is 5km away.", 5),
        ("It is 5m long.", 5),
        ("It covers 12 cm² in all.", 12),
        ("She goes at 12 m/s.", 12),
        ("He earns $15/hour.", 15),
        ("He earns $15 a day.", 15),
        ("It is a 5-day trip.", 5),
        ("She came 3rd!", 3),
        ("It's 5!", 5),
        ("In 2020, 15 came.", 15),
        ("Totals:\n- 72", 72),
        ("Total - 72", 72),
        ("Total:72", 72),
        ("| total | 72 |", 72),
        ("3 + 4 -> 7", 7),
        ("48/2 = 24, 24 + 48 = 72", 72),
        ("It rose by 20%.", 20),
        ("It is -5°C.", -5),
        ("They leave at 5 p.m.", 5),
        ("It costs $5 million.", 5_000_000),
        ("There are 24 values of $n$.", 24),
        ("So\n\\[\nx + y = 12\n\\]", 12),
        ("Ответ: 12 яблок", 12),
        ("उत्तर 12 है।", 12),
        ("La risposta è 12", 12),
        ("Answer: 16 - 3 = 13\nThen twice that is 26.", 26),
        ("That leaves $4 million.", 4),
        ("She pays $2k a month.", 2000),
        ("So 100/5 = 5A/5 or 20 = A.", 20),
        ("You get 12 😀", 12),
    ],
)
def test_units_and_punctuation_do_not_hide_a_number(reply, number):
    assert FINAL_NUMBER.agrees(reply, number)


@pytest.mark.parametrize(
    "answer",
    [
        *[
            r"5\sqrt{2}",
            r"2^{10}",
            r"2**10",
            r"2³",
            r"√2",
            r"sqrt(2)",
            r"2π",
            r"4:30",
            r"52_8",
            r"0.\overline{3}",
            r"2xy",
            r"3i",
            r"x>5",
            r"1/0",
            r"10-5",
            r"1/2/2020",
        ],
        *["2 or 3", "(2, 3)", r"\log_2 3", r"3 \times 10^5", r"\boxed{2} and \boxed{3}", r"\boxed{x=2, y=3}"],
    ],
)
def test_a_digit_within_other_mathematics_is_no_number(answer):
    for text in answer, f"So we get {answer}.":
        assert "metric math" in FINAL_NUMBER.objection(text)
        assert not any(FINAL_NUMBER.agrees(text, number) for number in [*range(53), 2020])


@pytest.mark.parametrize("reference", ["3 hours 20 minutes", "The roots are 1, 2.", "2x + 3y = 5", "5!", "2m", "ab-3"])
def test_final_number_refuses_a_reference_that_is_more_than_its_last_number(reference):
    assert "metric math" in FINAL_NUMBER.objection(reference)


def test_math_refuses_prose_and_reads_bare_latex():
    assert "no mathematical answer" in MATH.objection("It depends on the weather.")
    assert MATH.agrees(r"The answer is 5\sqrt{2}.", r"\sqrt{50}") and not MATH.agrees(r"5\sqrt{2}", 5)
    assert MATH.agrees(r"\boxed{2} or \boxed{3}", "3, 2") and not MATH.agrees(r"\boxed{2} or \boxed{3}", 3)
    assert MATH.agrees(r"\sqrt{50}", r"So we get 5 \sqrt{2} in all.") and not MATH.agrees(r"We get 5\sqrt{2}.", 5)
    assert not MATH.agrees("", "0")


def test_a_reply_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r},'w')"
    for place in ["@", r"\boxed{@}", "The result is @ today", r"\boxed{\text{@}}", r"\boxed{f(@)}", r"\boxed{x_{@}}"]:
        assert not MATH.agrees(place.replace("@", code), "x + 1")
    assert not (tmp_path / "ran").exists()


def worker_process():
    (process,) = [child for child in psutil.Process().children() if "math_worker.py" in " ".join(child.cmdline())]
    return process


def test_math_outlasts_a_schedulers_signals_and_a_costly_reply_on_any_thread(monkeypatch):
    assert MATH.agrees("1/2", "0.5")
    first, alarm_handler = worker_process(), signal.getsignal(signal.SIGALRM)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        first.send_signal(number)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(MATH.agrees, ["1/2", "1/3"] * 8, ["0.5"] * 16)) == [True, False] * 8
        assert worker_process() == first
        with monkeypatch.context() as patch:
            patch.setattr(math_answers, "CPU_SECONDS", 0.3)
            assert threads.submit(MATH.agrees, r"\boxed{9^{9^{9^9}}}", "1").result(60) is False
    assert not first.is_running() and signal.getsignal(signal.SIGALRM) == alarm_handler
    assert MATH.agrees("1/2", "0.5")


def test_a_killed_worker_is_an_error_and_an_interrupt_leaves_no_stale_verdict():
    assert MATH.agrees("2", "2")
    worker_process().kill()
    with pytest.raises(MetricError, match="ended with code -9"):
        MATH.agrees("2", "2")
    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR2]).start()
            MATH.agrees(r"\boxed{9^{9^{9^9}}}", "1")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert MATH.agrees("2", "2")


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1}", "<answer>", "#### ", "answer is ", "1,", "1 ", "a", " ", "("]
)
def test_a_reply_that_repeats_itself_is_read_quickly(piece):
    start = time.process_time()
    for name in ("final_number", "contains", "json_match"):
        assert not BUILT_IN[name].agrees(f"So {piece * 5000} then", "7")
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("reply", "reference", "is_found"),
    [
        ("That is incorrect.", "correct", False),
        ("Not incorrect, but correct.", "correct", True),
        ("14", "4", False),
        ("It is 4.5", "4", False),
        ("It is 3.4", "4", False),
        ("It is 1,400", "400", False),
        ("It is -4", "4", False),
        ("It is 4.", "4", True),
        ("Pages 3-4, or 5", "4", True),
        ("I use C++daily", "C++", True),
        ("cafés", "café", False),
        ("भारतीय", "भारत", False),
        ("यह भारत है", "भारत", True),
        ("首都是北京市", "北京", True),
        ("答えはParisです", "Paris", True),
        ("一共14个", "4", False),
        ("一共4个", "4", True),
        ("서울입니다", "서울", True),
        ("เมืองกรุงเทพมหานคร", "กรุงเทพ", True),
    ],
)
def test_contains_finds_whole_words(reply, reference, is_found):
    assert BUILT_IN["contains"].agrees(reply, reference) is is_found


@pytest.mark.parametrize("name", ["exact_match", "contains", "json_match"])
def test_an_accent_matches_however_it_is_encoded(name):
    text = '{"café": "서울 é"}'
    apart = unicodedata.normalize("NFD", text)
    assert BUILT_IN[name].agrees(apart, text) and BUILT_IN[name].agrees(text, apart)
    assert not BUILT_IN[name].agrees(apart, text.replace("é", "e"))


@pytest.mark.parametrize("value", [{"town": "Alton", "note": "```"}, [2], [0.1, None, True], 3, None])
def test_json_in_a_fence_wins_over_brackets_before_it(value):
    for reply in ["From [1] and {}:\n```json\n@\n```", "[1, 2]\n```python\n[1]\n```\nSo:\r\n```\r\n@\r\n```\r\nDone."]:
        reply = reply.replace("@", json.dumps(value))
        assert BUILT_IN["json_match"].agrees(reply, value) and BUILT_IN["json_match"].agrees(json.dumps(value), reply)
        assert not BUILT_IN["json_match"].agrees(reply, [1])


def test_a_footnote_is_the_answer_only_if_nothing_else_is():
    assert BUILT_IN["json_match"].agrees('From source [1]: {"a": [2]}', {"a": [2]})
    assert BUILT_IN["json_match"].agrees("The list is [1].", [1])


def test_same_json():
    assert same_json({"a": [1, {"b": 0.1}], "c": None}, {"c": None, "a": [1.0, {"b": 0.1}]})
    values = [True, 1, "1", [1], [True], [1, 1], {"1": 1}, {"1": True}, None, False, 0, "", [], {}, float("nan")]
    for first, a in enumerate(values):
        assert [same_json(a, b) for b in values] == [first == second for second in range(len(values))]


@helpers.needs_shared
def test_gsm8k_solutions_are_all_read():
    for line in (helpers.SHARED / "gsm8k-train-2000.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        number = int(solution.split()[-1].replace(",", ""))
        assert FINAL_NUMBER.agrees(f"It is {number}.", solution) and not FINAL_NUMBER.agrees(str(number + 1), solution)


def test_eval_takes_math_where_final_number_refuses(cli, tiny_model, tmp_path):
    rows = [{"question": "red", "answer": answer} for answer in ("4", r"3\sqrt{2}")]
    command = "eval", tiny_model(), "--data", helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "--max-tokens", 2
    code, _, err = cli(*command, "--metric", "final_number")
    assert code == 2 and "rows.jsonl, line 2" in err and "use the metric math" in err
    code, out, _ = cli(*command, "--metric", "math", "--json")
    assert code == 0 and json.loads(out)["metrics"] == {"math": 0}


@pytest.mark.parametrize(
    "reply",
    [
        "Let's find the answer:\n\n1. She has 3 boxes.\n2. Each holds 4.\n\nSo she has 12 eggs.",
        "**Answer:**\n1. 3 boxes\n2. 3*4 = 12",
        "Answer:\n**1)** Count the boxes\n**2)** That gives 12.",
        "#### 1. Setup\nThere are 3 boxes.\n#### 2. Multiply\nSo she has 12 eggs.",
        "Answer:\n12.\nThat took 2 steps.",
    ],
)
def test_the_number_of_a_step_is_no_answer(reply):
    for metric in (FINAL_NUMBER, MATH):
        assert [metric.agrees(reply, reference) for reference in ("12", "1", "2")] == [True, False, False]
