"""Deploys to one device, or to several at once, of which none switches unless all can."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from deploykit.errors import DeploykitError
from deploykit.workflows.deployment.device import Deployment
from deploykit.workflows.deployment.workers import Workers
from deploykit.workflows.results.shipping import DeployResult, DeployTable

Step = Callable[[Deployment], None]


def run_one(deployment: Deployment, only_describe: bool) -> DeployResult:
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch, closing(deployment):
        deployment.reach()
        if only_describe:
            deployment.describe()
        else:
            deployment.build(Path(scratch))
            deployment.stage()
        if deployment.result is None:
            deployment.switch()
    assert deployment.result
    return deployment.result


def run_all(deployments: Sequence[Deployment], only_describe: bool, is_undo: bool) -> DeployTable:
    """`is_undo` is for a rollback that names no release, and so is not safe to repeat."""
    with tempfile.TemporaryDirectory(prefix="deploykit-") as scratch, _together(deployments) as run:
        run("Reaching", Deployment.reach)
        if only_describe:
            run("Reading", Deployment.describe)
            return _table(deployments)
        for deployment in deployments:
            _try(deployment, functools.partial(Deployment.build, scratch=Path(scratch)))
        run("Staging and testing on", Deployment.stage)
        if failed := [str(each.request.device) for each in deployments if each.result]:
            reason = f"It is ready, and waits for {', '.join(failed)}."
            run("Clearing up on", functools.partial(Deployment.hold_back, reason=reason))
            return _table(deployments, "No device was switched.")
        run("Switching", Deployment.switch)
    if is_undo:
        digests = {each.candidate.name.partition("-")[2] for each in deployments if each.candidate}
        advice = f"add --release {min(digests)}" if len(digests) == 1 else "name only those left"
        return _table(deployments, f"Repeating this would take some back twice: {advice}.")
    return _table(deployments, "The same command finishes the job.")


@contextmanager
def _together(deployments: Sequence[Deployment]) -> Iterator[Callable[[str, Step], None]]:
    """Gives a function that takes every device that is still going through a step."""
    workers, busy = Workers(len(deployments)), set[Deployment]()

    def take(deployment: Deployment, step: Step) -> None:
        _try(deployment, step)
        busy.discard(deployment)

    def run(verb: str, step: Step) -> None:
        if step is Deployment.switch:
            busy.update(deployments)
        steps = [functools.partial(take, each, step) for each in deployments]
        workers.run(f"{verb} {len(deployments)} devices", steps)

    try:
        try:
            yield run
        finally:
            workers.stop([each.close for each in deployments])
    except BaseException as error:
        for each in deployments:
            state = "It was being switched: --status tells." if each in busy else each.state
            error.add_note(f"{each.request.device}: {state}")
        raise


def _try(deployment: Deployment, step: Step) -> None:
    if deployment.result is None:
        try:
            step(deployment)
        except DeploykitError as error:
            deployment.stop_by(error)


def _table(deployments: Sequence[Deployment], advice: str = "") -> DeployTable:
    results = tuple(each.result for each in deployments if each.result)
    passed = all(result.passed for result in results)
    return DeployTable(results, passed, "" if passed else advice)
