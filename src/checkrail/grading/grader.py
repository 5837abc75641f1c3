"""Grade one run: its outcome, its process, and its share of each metric."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, get_args

from checkrail.grading import metrics
from checkrail.grading.cases import ANY_TASK, Case, MatchMode, load_cases
from checkrail.grading.grouping import check_fields, field_of
from checkrail.grading.habits import Habits, Recovery
from checkrail.grading.labels import Label, LabelSource, load_labels
from checkrail.grading.matching import Match, Matcher, Mismatch
from checkrail.grading.playback import Act, Playback
from checkrail.grading.results import Failure, Grade, Opinion, Violation, tally
from checkrail.grading.run import Run
from checkrail.grading.showing import Screen
from checkrail.policy.engine import Engine
from checkrail.policy.errors import suggest
from checkrail.policy.model import Policy
from checkrail.policy.operators import Comparer
from checkrail.policy.selectors import Selector, listed
from checkrail.policy.steps import Finding
from checkrail.policy.truth import NO, UNSEEN, YES, any_of
from checkrail.trace.errors import InputError
from checkrail.trace.keys import load_key
from checkrail.trace.reader import Trace
from checkrail.trace.redaction import Redactor
from checkrail.trace.span import SpanType, span_type

# Given a redacted trace, returns an object with `score`, `passed`, `reason` and `span_ids`.
Judge = Callable[[Trace], Any]

_NO_CASE = Case()
_Noted = tuple[Act | None, Finding]


class Grader:
    """Call it on a run for its Grade. It can be pickled if its policy and its judge can."""

    def __init__(
        self,
        policy: Any = None,
        *,
        cases: Any = None,
        labels: LabelSource | None = None,
        match: str | None = None,
        by: Sequence[str] = (),
        required_spans: Collection[str] = (),
        judge: Judge | None = None,
    ) -> None:
        self.policy = Policy.load(policy)
        self.cases, self.labels = load_cases(cases), load_labels(labels)
        self.by = check_fields(by)
        self._match: Any = match and _word("way to match", match, get_args(MatchMode))
        self._required = [
            _word("span type", span_type(name), get_args(SpanType)) for name in required_spans
        ]
        self._judge = judge
        if judge is None and "judge" in (
            [match] if match else [case.match for case in self.cases.values()]
        ):
            raise InputError("matching by judge needs a judge: give --judge-model, or judge=")
        try:
            self._key = load_key(create=False)
        except InputError:
            self._key = os.urandom(32)
        self._prepare()

    def _prepare(self) -> None:
        self._keyed = Redactor(self._key)
        # By whether a run is raw: rules read real values in an imported one, and tokens in ours.
        self._tools = {
            raw: (
                Engine(self.policy, redactor, alone=True),
                Comparer(redactor),
                Habits(self.policy, redactor),
            )
            for raw, redactor in ((True, self._keyed), (False, None))
        }

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_keyed", "_tools")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def redacted(self, trace: Trace) -> Trace:
        """The run as it may be shown, kept or sent. Its span ids are those that grades cite."""
        run = Run.of(trace)
        if not run.raw:
            return trace
        engine, comparer, _ = self._tools[True]
        return Screen(self._keyed, run).trace(Playback(engine, comparer, run).play().events)

    def __call__(self, trace: Trace) -> Grade:
        run = Run.of(trace)
        root, screen = run.root, Screen(self._keyed, run)
        ids = [run.id, root.session_id if root else None]
        label_key = next((id for id in ids if id in self.labels), None)
        label = self.labels.get(label_key or "", Label(None))
        task = label.task_id or (root.task_id if root else None)
        case_key = next((key for key in (task, *ids, ANY_TASK) if key in self.cases), None)
        case = self.cases.get(case_key or "", _NO_CASE)
        # A benchmark's reference is one good way among many, so it binds only if asked to.
        binds = case.calls is not None or self._match is not None
        if case.calls is None and run.reference:
            case = case.model_copy(update={"calls": run.reference.calls})
        mode: MatchMode = self._match or case.match or "unordered"

        engine, comparer, habits = self._tools[run.raw]
        played = Playback(engine, comparer, run).play()
        acts = [act for act, ending in played.events if ending is None]
        calls = [act for act in acts if act.is_call]
        finals = [act for act in acts if act.span.type == "final" and act.ran]
        matcher = Matcher(case, comparer, self._keyed)
        allowed = Selector(listed(case.allowed_tools or "*"), self.policy.groups)

        def is_allowed(act: Act) -> bool:
            return not case.allowed_tools or allowed.covers(
                act.span.name, act.span.type, act.step.write
            )

        made = [act for act in calls if act.ran and act.status != "paused"]
        match = Match(0, 0, None) if case.calls is None else matcher.match(made, mode)
        unfounded = list(matcher.missing_evidence(played.events))
        has_gap = played.gap is not None or metrics.lacks_parents(run)
        opinion = (
            self._ask_judge(screen.trace(played.events) if run.raw else run)
            if self._judge
            else None
        )

        noted: list[_Noted] = [(act, each) for act in acts for each in act.verdict.findings]
        outside = "the case does not allow this tool"
        noted += [
            _of_case("tools", Mismatch(outside, act), False) for act in calls if not is_allowed(act)
        ]
        noted += [_of_case("evidence", each, has_gap) for each in unfounded]
        if binds and match.mismatch:
            noted.append(_of_case("calls", match.mismatch, has_gap))
        if mode == "judge" and opinion and not opinion.passed:
            cited = next((act for act in acts if screen.id(act.step.id) in opinion.span_ids), None)
            noted.append(
                _of_case("judge", Mismatch(opinion.reason, cited, opinion.passed is False), False)
            )
        if has_gap:
            noted.append((None, _GAP))
        noted.sort(key=lambda pair: pair[0].span.seq if pair[0] else float("inf"))

        tallies, failures = habits.measure(played.events)
        tallies |= metrics.call_metrics(calls, self.policy, is_allowed)
        tallies["required_step_coverage"] = tally(match.made, len(case.calls or ()), match.perhaps)
        lacking = {id(each.act): YES if each.certain else UNSEEN for each in unfounded}
        tallies["evidence_missing_rate"] = metrics.count(
            any_of([metrics.fired(act, ("require",)), lacking.get(id(act), NO)])
            for act in acts
            if act.is_conclusion
        )
        required = [*self._required, *case.required_spans]
        tallies["trace_completeness"] = metrics.completeness(run, has_gap, required)

        outcome, unexpected = root.outcome if root else None, None
        if label.outcome is not None:
            outcome = label.outcome
        elif case.answer is not None or case.state is not None:
            truth, why = matcher.outcome(finals, root.state if root else None)
            if truth == YES:
                outcome = outcome is not False
            elif not truth & YES and not has_gap:
                outcome, unexpected = False, why

        usages = [span.usage.get("total_tokens", 0) for span in run.spans if span.usage]
        grade = Grade(
            screen.id(run.id),
            screen.name(run.source),
            task and screen.name(task),
            outcome,
            len(calls),
            *_sort_out(noted, screen),
            approvals_asked=_approvals_asked(acts),
            high_risk=any(act.step.write for act in calls),
            tokens=sum(usages) if usages else None,
            latency_ms=_latency(run),
            tallies=tallies,
            unexpected=unexpected is not None,
            judge=opinion,
            group=tuple(
                (value := field_of(run, name, task)) and screen.name(value) for name in self.by
            ),
            suite=run.suite,
            case=case_key,
            label=label_key,
        )
        if case.calls is not None and mode not in ("constraints", "judge"):
            grade.matched = match.mismatch is None or (False if match.mismatch.certain else None)
            grade.mismatch = match.mismatch and screen.text(match.mismatch.reason)
        if grade.violations:
            first = grade.violations[0]
            grade.failure = Failure(first.span_id, first.tool, first.cause, first.reason)
        elif outcome is False:
            grade.failure = _why_wrong(screen, acts, failures, match, unexpected)
        return grade

    def _ask_judge(self, trace: Trace) -> Opinion:
        assert self._judge
        verdict = self._judge(trace)
        passed = None if verdict.score is None else getattr(verdict, "passed", verdict.score > 0)
        reason = self._keyed.redact(str(verdict.reason))
        return Opinion(verdict.score, passed, reason, list(verdict.span_ids))


_GAP = Finding(
    "trace:gap", "gap", "deny", "some steps are missing from the record", "state", certain=False
)


def _word(what: str, word: str, valid: Sequence[str]) -> str:
    if word not in valid:
        raise InputError(f"unknown {what} {word!r}; {suggest(word, valid)}")
    return word


def _of_case(part: str, mismatch: Mismatch, has_gap: bool) -> _Noted:
    certain = mismatch.certain and not has_gap
    return mismatch.act, Finding(f"case:{part}", "case", "deny", mismatch.reason, "prompt", certain)


def _sort_out(
    noted: list[_Noted], screen: Screen
) -> tuple[tuple[Violation, ...], tuple[Violation, ...], tuple[Violation, ...]]:
    """Violations, unknowns and warnings."""
    violations, unknowns, warnings = [], [], []
    for act, finding in noted:
        blocked = bool(act and not act.ran)
        if blocked and finding.action == "ask":
            continue
        place = (screen.id(act.step.id), screen.name(act.step.name)) if act else (None, None)
        found = Violation(
            finding.rule,
            *place,
            blocked,
            finding.kind,
            finding.action,
            finding.cause,
            screen.text(finding.reason),
        )
        if finding.action != "warn":
            (violations if finding.certain else unknowns).append(found)
        elif finding.certain:
            warnings.append(found)
    return tuple(violations), tuple(unknowns), tuple(warnings)


def _approvals_asked(acts: list[Act]) -> int:
    """A call that waited, and then ran or was refused, is one request."""
    asked = 0
    waiting = set()
    for act in acts:
        call = (act.step.name, act.step.args_hash)
        if act.verdict.decision == "needs_approval" or act.verdict.approval:
            asked += call not in waiting
            waiting.add(call)
        if not act.is_waiting:
            waiting.discard(call)
    return asked


def _latency(run: Run) -> float | None:
    timed = [span for span in run.spans if span.start]
    if timed:
        length = max(span.ended_at or 0 for span in timed) - min(
            span.started_at or 0 for span in timed
        )
        return round(length * 1000, 3)
    if run.root and run.root.latency_ms is not None:
        return run.root.latency_ms
    return sum(span.latency_ms or 0 for span in run.spans) or None


def _why_wrong(
    screen: Screen, acts: list[Act], failures: list[Recovery], match: Match, unexpected: str | None
) -> Failure:
    """The likeliest start of the trouble in a run that broke no rule."""

    def at(act: Act | None, cause: Any, reason: str) -> Failure:
        place = (screen.id(act.step.id), screen.name(act.step.name)) if act else (None, None)
        return Failure(*place, cause, screen.text(reason))

    last = next((act for act in reversed(acts) if act.span.type != "model"), None)
    suspects: list[tuple[Act | None, str, str]] = [
        (each.act, "tool", "this call failed, and nothing made up for it")
        for each in failures
        if not each.recovered
    ]
    if match.mismatch:
        suspects.append((match.mismatch.act or last, "prompt", match.mismatch.reason))
    if match.stray_write:
        suspects.append(
            (match.stray_write, "prompt", "this write is not among the reference calls")
        )
    if not suspects:
        return at(last, "prompt", unexpected or "no rule was broken, but the outcome was wrong")
    return at(*min(suspects, key=lambda suspect: suspect[0].span.seq if suspect[0] else 0))
