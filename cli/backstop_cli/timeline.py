"""Incidents in words, for `history` and `explain`."""

from collections.abc import Iterator, Sequence
from typing import Any

from backstop_cli import printing
from backstop_core.text import counted, listed

OUTCOMES = {
    "Recovered": "ran again after",
    "Readmitted": "had quota again after",
    "Gone": "had ended or was replaced after",
    "Over": "worked again after",
    "": "waited for",
}


def _name(job: dict[str, Any]) -> str:
    """The Workload of a Deployment's pod has a name that its owner never chose."""
    service = next((owner for owner in job["owners"] if owner.startswith("Deployment/")), "")
    return f"a pod of {service} in {job['job'].partition('/')[0]}" if service else str(job["job"])


def _job_in_words(job: dict[str, Any]) -> str:
    stopped = f"{_name(job)} ({counted(job['gpus'], 'GPU')} of {job['queue'] or 'no queue'})"
    if job["how"] in ("LeftAlone", "WouldRequeue", "WouldEvict"):
        return f"{stopped}: {job['why']}"
    ended = OUTCOMES.get(job["outcome"], f"ended as {job['outcome']} after")
    after = f"{ended} {printing.roughly(job['seconds'])}" if job["until"] else "is still down"
    return f"{stopped} {after}" + (
        f". It was evicted for {job['why'].removeprefix('For ')}" if job["how"] in ("Parked", "Preempted") else ""
    )


def _rows(incident: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    for fault in incident["faults"]:
        serial = f" (serial {fault['serial']})" if fault["serial"] else ""
        device = "" if fault["device"] == "node" else f"{fault['device']}{serial}: "
        yield fault["since"], fault["severity"], device + fault["message"]
    if others := incident["together"]:
        yield incident["startedAt"], "Together", f"with {listed(others)}, in domain {incident['domain']}"
    for hold in incident["holds"]:
        words = f"{hold['amount']} {hold['resource']} of the quota of {hold['queue']}, at the most"
        yield incident["startedAt"], "WouldHold" if hold["observed"] else "Held", words
    yield from ((job["since"], job["how"], _job_in_words(job)) for job in _jobs(incident))
    yield from ((step["at"], step["phase"], step["why"]) for step in incident["repairs"])
    if incident["endedAt"]:
        idle = f"{incident['gpuHours']:.2f} GPU-hours of the node lay idle" if incident["gpuHours"] else "It is over"
        yield incident["endedAt"], incident["state"], idle


def _jobs(incident: dict[str, Any]) -> list[dict[str, Any]]:
    return [*incident["recoveries"], *incident["evictions"]]


def show(page: printing.Page, incidents: Sequence[dict[str, Any]]) -> None:
    if len(incidents) > printing.SHOWN:
        page.title(f"The latest {printing.SHOWN} of {len(incidents)} incidents; -o json lists all.")
    for incident in incidents[-printing.SHOWN :]:
        marks = {
            "a drill": incident["drill"],
            "maintenance": incident["maintenance"],
            "a stalled job and no fault of the node": incident["stall"],
            "in observe mode": incident["observed"],
            "still open": not incident["endedAt"],
            f"opened again {counted(incident['repeats'], 'time')}": incident["repeats"],
            "too long to record whole": incident["cut"],
        }
        title = ", ".join((f"Incident on node {incident['node']}", *(words for words, on in marks.items() if on)))
        page.table(title, sorted(_rows(incident), key=lambda row: row[0]))


def show_cost(page: printing.Page, incidents: Sequence[dict[str, Any]], cost: dict[str, Any]) -> None:
    """For the owner of the jobs in these incidents."""
    if incidents:
        page.title("What it cost")
        page.line(
            f"  {counted(cost['stops'], 'stop')}, {printing.roughly(cost['seconds'])} of waiting and ",
            f"{cost['gpuHours']:.2f} GPU-hours. Work that was lost since a checkpoint is not counted.",
        )
    advice = dict.fromkeys(
        (_name(job), job["whatToSet"]) for incident in reversed(incidents) for job in _jobs(incident)
    )
    page.table("What to set", advice)
