"""A task group for tasks that only assist the block which starts them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def unwrapping_task_group() -> AsyncIterator[TaskGroup]:
    """Like anyio's task group, except that an exception from the block is raised as itself.

    The tasks are cancelled first. An exception from one of them is still raised in a group.
    """
    failure = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except Exception as error:
            failure = error
            tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure
