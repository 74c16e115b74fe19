"""The set-up of a pooled database connection. Which request happens to open or test one is chance."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from tine.capture.boundary import Boundary, Function, Patch, where_present
from tine.engine.session import current_recorded


def _as_set_up(original: Function) -> Function:
    def set_up(*arguments: Any, **options: Any) -> Any:
        with _aside():
            return original(*arguments, **options)

    async def aset_up(*arguments: Any, **options: Any) -> Any:
        with _aside():
            return await original(*arguments, **options)

    return aset_up if inspect.iscoroutinefunction(original) else set_up


def _aside() -> AbstractContextManager[None]:
    session = current_recorded()
    return session.setting_up() if session else nullcontext()


def _patches(owner: str, names: tuple[str, ...], module: Any) -> list[Patch]:
    """A version that lacks one of them only has that set-up among the steps of its request."""
    return where_present(getattr(module, owner, None), _as_set_up, *names)


BOUNDARIES = [
    Boundary("pool", module, partial(_patches, owner, names))
    for module, owner, names in (
        ("sqlalchemy.pool.base", "_ConnectionRecord", ("_ConnectionRecord__connect",)),
        ("sqlalchemy.dialects.postgresql.asyncpg", "PGDialect_asyncpg", ("do_ping",)),
        ("sqlalchemy.dialects.postgresql._psycopg_common", "_PGDialect_common_psycopg", ("do_ping",)),
        ("sqlalchemy.engine.default", "DefaultDialect", ("do_ping",)),
        ("psycopg2.pool", "AbstractConnectionPool", ("_connect",)),
        ("psycopg_pool.pool", "ConnectionPool", ("_connect", "check_connection")),
        ("psycopg_pool.pool_async", "AsyncConnectionPool", ("_connect", "check_connection")),
        ("asyncpg.pool", "Pool", ("_get_new_connection",)),
        ("django.db.backends.base.base", "BaseDatabaseWrapper", ("connect", "close_if_health_check_failed")),
    )
]
