"""The third stage: checks the winner at full size, times it afresh, and remembers it if the search was not starved."""

from dataclasses import replace

from gpubench.backends import Tile
from gpubench.backends.kernel import Origin
from gpubench.results.format import UNTUNED, Baseline
from gpubench.runner.job_result import JobResult, trial_of
from gpubench.runner.tuner.lab import Lab
from gpubench.runner.tuner.race import finalists, race, race_times
from gpubench.runner.tuner.screen import screen
from gpubench.runner.tuner.state import Tuning
from gpubench.tuning.cache import Conclusion, tile_key
from gpubench.units import tile_text
from gpubench.worker import Failed, Measured, Passed, Skipped
from gpubench.worker.requests import Confirm, Sampling, Verify
from gpubench.worker.supervisor import attempt

_MORE = "run again, or raise --budget"


def finish(tuning: Tuning, lab: Lab, sampling: Sampling) -> JobResult:
    """Takes a job that has been screened, in this run or an earlier one, to its result."""
    job_result = _remembered(tuning, tuning.remembered, lab, sampling) if tuning.remembered else None
    if job_result is None:
        job_result = confirm(tuning, race(tuning, lab), lab, sampling)
        if isinstance(job_result.outcome, Measured) and tuning.ranked and not tuning.is_starved(lab.effort):
            _remember(tuning, job_result.tile or {}, job_result.outcome, lab)
    if tuning.plan.origin is not Origin.VENDOR:  # whose forms are kernels apart
        _check_again(tuning, job_result, lab)
        job_result = _failed_by_a_wrong_tile(tuning, job_result)
    return _annotated(tuning, job_result, lab)


def _check_again(tuning: Tuning, job_result: JobResult, lab: Lab) -> None:
    """Gives every check to each tile that was wrong and has since passed a trial, which has only the seeded data."""
    for trial in tuning.trials:
        if trial.status == "ok" and tile_key(trial.tile) in tuning.cache.wrong:
            is_winner = trial.tile == job_result.tile
            outcome = job_result.outcome if is_winner else attempt(lab.worker, Verify(tuning.job, trial.tile))
            if isinstance(outcome, Passed):
                tuning.cache.acquit(trial.tile)
            else:
                tuning.cache.add(trial_of(trial.tile, outcome))


def _failed_by_a_wrong_tile(tuning: Tuning, job_result: JobResult) -> JobResult:
    """A kernel that is wrong at one of its tiles is wrong, whichever won."""
    wrong = [trial for trial in tuning.cache.wrong.values() if tuning.is_in_space(trial.tile)]
    if not wrong or isinstance(job_result.outcome, Failed):
        return job_result
    first, more = wrong[0], f" and {len(wrong) - 1} more" if len(wrong) > 1 else ""
    earlier = "" if tuning.has_tried(first.tile) else ", in an earlier run that this one had no budget to repeat"
    outcome = Failed("wrong", f"with the tile {tile_text(first.tile)}{more}{earlier}: {first.reason}")
    return replace(job_result, outcome=outcome, tile=first.tile)


def confirm(tuning: Tuning, ranking: list[Tile], lab: Lab, sampling: Sampling) -> JobResult:
    """The first of the ranking that passes at full size, timed beside the baseline."""
    if not ranking:
        return _without_a_winner(tuning, lab, sampling)
    # A vendor's few forms are different algorithms, so the failure of some says nothing of the rest.
    for tile in ranking if tuning.plan.origin is Origin.VENDOR else ranking[: lab.effort.profile.fallbacks]:
        baseline = tuning.baseline
        outcome = _measure(tuning, tile, None if tile == baseline else baseline, lab, sampling)
        if not isinstance(outcome, Measured):
            tuning.cache.add(trial_of(tile, outcome))
            continue
        if (rival := outcome.baseline) and rival.gain * lab.effort.profile.upset < 1:
            instead = _measure(tuning, rival.tile, None, lab, sampling)
            if isinstance(instead, Measured):
                tile, outcome = rival.tile, instead
            else:
                tuning.cache.add(trial_of(rival.tile, instead))
                outcome = replace(outcome, baseline=None)
        if tile == baseline:
            outcome = replace(outcome, baseline=Baseline(tile=tile, gain=1.0))
        break
    return JobResult(outcome, tile, "tuned")


def _measure(
    tuning: Tuning, tile: Tile, rival: Tile | None, lab: Lab, sampling: Sampling
) -> Measured | Failed | Skipped:
    lab.report(tuning.job, "checking and timing")
    outcome = attempt(lab.worker, Confirm(tuning.job, tile, rival, sampling))
    if rival is not None and isinstance(outcome, Failed) and outcome.status != "wrong":  # the fault may be the rival's
        return _measure(tuning, tile, None, lab, sampling)
    return outcome


def _without_a_winner(tuning: Tuning, lab: Lab, sampling: Sampling) -> JobResult:
    """The default is made for this device, which a suite's tile may not have been."""
    tile = tuning.plan.default
    trial = next((trial for trial in tuning.trials if trial.tile == tile), None)
    if trial and (trial.status == "crashed" or trial.status == "timeout"):
        return JobResult(Failed(trial.status, trial.reason or ""), tile, "default")
    return JobResult(_measure(tuning, tile, None, lab, sampling), tile, "default")


def _remembered(tuning: Tuning, earlier: Conclusion, lab: Lab, sampling: Sampling) -> JobResult | None:
    """An earlier run's winner, or None if it no longer deserves to be, in which case the job is ready to race."""
    outcome = _measure(tuning, earlier.tile, None, lab, sampling)
    if not isinstance(outcome, Measured):
        tuning.cache.add(trial_of(earlier.tile, outcome))
        if tuning.ranked:
            return None
        return JobResult(outcome) if isinstance(outcome, Skipped) else JobResult(outcome, earlier.tile, "tuned")
    profile, baseline = lab.effort.profile, earlier.baseline
    times = sorted([outcome.median_ms, earlier.median_ms or outcome.median_ms])
    # A plugin's speed can depend on what no fingerprint sees, such as a setting or an installed library.
    is_in_doubt = tuning.plan.origin is Origin.PLUGIN or times[1] > profile.drift * times[0]
    rivals = [tile for tile in finalists(tuning, profile) if tile != earlier.tile]
    if is_in_doubt and rivals:
        raced = race_times(tuning, [earlier.tile, *rivals], lab)
        if raced is None or raced[0] > profile.upset * profile.slice_margin * min(raced):
            tuning.notes.append("the cached winner lost when it was timed afresh, so the case was tuned again")
            tuning.forget()
            screen([tuning], lab)
            return None
        if baseline and baseline.tile in rivals and raced[0] and tuning.screened == tuning.job:
            baseline = Baseline(tile=baseline.tile, gain=raced[1 + rivals.index(baseline.tile)] / raced[0])
    return JobResult(replace(outcome, baseline=baseline), earlier.tile, "tuned")


def _remember(tuning: Tuning, tile: Tile, outcome: Measured, lab: Lab) -> None:
    earlier = tuning.cache.conclusions.get(tuning.space)
    trials = tuning.most if tuning.plan.origin is Origin.VENDOR else lab.effort.trials
    is_whole = tuning.plan.origin is Origin.VENDOR or len(tuning.trials) >= trials or tuning.has_tried_all
    seconds = None if is_whole else max(tuning.allowed_s, (earlier and earlier.seconds) or 0)
    tuning.cache.conclude(
        Conclusion(
            space=tuning.space,
            trials=trials,
            seconds=seconds,
            tile=tile,
            baseline=outcome.baseline,
            median_ms=outcome.median_ms,
        )
    )


def _annotated(tuning: Tuning, job_result: JobResult, lab: Lab) -> JobResult:
    """With the trials, and with what a reader must know about how far the search got."""
    notes, trials, outcome = list(tuning.notes), tuning.trials, job_result.outcome
    for statuses, what in ((("wrong",), "gave wrong results"), (("crashed", "timeout"), "crashed or hung")):
        if faulty := [trial for trial in trials if trial.status in statuses and trial.tile != job_result.tile]:
            first = tile_text(faulty[0].tile)
            which = f"{len(faulty)} other tiles, {first} among them," if len(faulty) > 1 else f"the tile {first}"
            notes.append(f"{which} {what}; the next run tries again")
    if tuning.is_starved(lab.effort) and isinstance(outcome, Measured):
        if all(trial.tile in tuning.baselines for trial in trials):
            source = "default" if job_result.tile == tuning.plan.default else tuning.plan.start_source
            untuned = replace(outcome, flags=[*outcome.flags, UNTUNED], baseline=None)
            job_result = replace(job_result, outcome=untuned, tile_source=source)
            notes.append(f"the tuning budget ran out first; {_MORE}")
        else:
            notes.append(f"the tuning budget ran out after a few tiles; {_MORE}")
    return replace(job_result, notes=notes, trials=trials)
