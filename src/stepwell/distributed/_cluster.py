"""A cluster's description: the address of each task of each job."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from stepwell.formats.protos.cluster import ClusterDef


class ClusterSpec:
    """The processes of a cluster, as named jobs of numbered tasks, each at a "host:port".

    Args:
        cluster: A `ClusterDef`, a `ClusterSpec`, or a dict from each job's name to its addresses: a
            list, or a dict by task index, which may have gaps.

    Example:
        >>> cluster = sw.distributed.ClusterSpec({"worker": ["node0:2222", "node1:2222"]})
        >>> cluster.task_address("worker", 1)
        'node1:2222'
    """

    def __init__(self, cluster: Any) -> None:
        if isinstance(cluster, ClusterSpec):
            cluster = cluster.as_cluster_def()
        if isinstance(cluster, ClusterDef):
            cluster = {job.name: dict(job.tasks) for job in cluster.job}
        if not isinstance(cluster, Mapping):
            raise TypeError(
                "cluster must be a dict from job names to lists of addresses, a ClusterDef or a "
                f"ClusterSpec, got {cluster!r}"
            )
        self._jobs = {_text("A job's name", job): _tasks(job, cluster[job]) for job in cluster}

    @property
    def jobs(self) -> list[str]:
        """The names of the jobs."""
        return list(self._jobs)

    def num_tasks(self, job_name: str) -> int:
        """How many of the job's tasks have an address.

        Args:
            job_name: The job's name, such as "worker".
        """
        return len(self._job(job_name))

    def task_indices(self, job_name: str) -> list[int]:
        """The indices of the job's tasks, in rising order.

        Args:
            job_name: The job's name, such as "worker".
        """
        return list(self._job(job_name))

    def task_address(self, job_name: str, task_index: int) -> str:
        """The "host:port" of one task.

        Args:
            job_name: The job's name, such as "worker".
            task_index: The task's number within it.

        Raises:
            ValueError: If there is no such job or task.
        """
        tasks = self._job(job_name)
        if task_index not in tasks:
            raise ValueError(
                f"No task with index {task_index!r} in job {job_name!r}, which has {list(tasks)}"
            )
        return tasks[task_index]

    def job_tasks(self, job_name: str) -> list[str | None]:
        """The job's addresses by task index, with None in each gap.

        Args:
            job_name: The job's name, such as "worker".
        """
        tasks = self._job(job_name)
        return [tasks.get(index) for index in range(max(tasks, default=-1) + 1)]

    def as_dict(self) -> dict[str, Any]:
        """Each job's addresses: a list, or a dict by index if it has gaps or no tasks."""
        return {
            job: list(tasks.values()) if max(tasks, default=0) == len(tasks) - 1 else dict(tasks)
            for job, tasks in self._jobs.items()
        }

    def as_cluster_def(self) -> Any:
        """A `ClusterDef`, with the jobs in alphabetical order."""
        return ClusterDef(job=[dict(name=job, tasks=self._jobs[job]) for job in sorted(self._jobs)])

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        return self._jobs == (other._jobs if isinstance(other, ClusterSpec) else other)

    def __repr__(self) -> str:
        return f"ClusterSpec({dict(sorted(self.as_dict().items()))})"

    def _job(self, name: str) -> dict[int, str]:
        if name not in self._jobs:
            raise ValueError(f"No such job in cluster: {name!r}. It has {self.jobs}")
        return self._jobs[name]


def _tasks(job: str, tasks: object) -> dict[int, str]:
    if isinstance(tasks, list | tuple):
        tasks = dict(enumerate(tasks))
    if not isinstance(tasks, Mapping) or not all(hasattr(index, "__index__") for index in tasks):
        raise TypeError(
            f"The tasks for job {job!r} must be a list or a dictionary from integers to strings, "
            f"got {tasks!r}"
        )
    if not all(0 <= index < 2**31 for index in tasks):
        raise ValueError(f"The task indices of job {job!r} must be in [0, 2**31), got {[*tasks]}")
    return {operator.index(i): _text("A task's address", tasks[i]) for i in sorted(tasks)}


def _text(what: str, value: object) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{what} must be a string, got {value!r}")
    return value.decode() if isinstance(value, bytes) else value
