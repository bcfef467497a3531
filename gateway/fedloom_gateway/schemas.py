"""Base classes of request and response bodies, and pagination. A field's alias is its name in the REST API."""

from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from fedloom.ledger.profile import JOB_NAME_PATTERN

T = TypeVar("T")

NAME_PATTERN = f"^{JOB_NAME_PATTERN}$"
"""Matches the name of a job, an organisation or a node."""


class RequestModel(BaseModel):
    """A request body. It accepts only the REST API's field names."""

    model_config = ConfigDict(extra="forbid")


class ResponseModel(BaseModel):
    """A response body. It is constructed by attribute name or alias, and serialised by alias."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class Page(ResponseModel, Generic[T]):
    """One page of a list, and the length of the whole list."""

    items: list[T]
    total: int


class Pagination(BaseModel):
    """The query parameters that select one page of a list."""

    offset: int = Field(0, ge=0, le=10**9)
    limit: int = Field(50, ge=1, le=100)

    def slice_items(self, items: list[T]) -> list[T]:
        """Return at most `limit` of `items`, starting at index `offset`."""
        return items[self.offset : self.offset + self.limit]


PaginationQuery = Annotated[Pagination, Query()]
