"""Tells the pytest plugin which agent to run the cases against."""

import os

import pytest
import shop


@pytest.fixture
def checkrail_guard():
    return shop.guard


@pytest.fixture
def checkrail_agent():
    yield shop.faulty_agent if os.environ.get("AGENT") == "faulty" else shop.fixed_agent
    assert shop.BODIES_RUN == []
