"""LangChain's agents, with nothing changed but the address."""

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.http.scripts import CALLS, OSLO, ROME
from tests.http.test_grammars import Trip


@tool
def weather(city: str, days: int = 1) -> str:
    """Tells the weather."""
    return f"{days} wet in {city}"


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_structured_output_has_its_type(served, use_responses_api):
    settings = {"model": "tiny", "api_key": "none", "max_retries": 0, "use_responses_api": use_responses_api}
    model = ChatOpenAI(base_url=f"{served.url}/v1", **settings).with_structured_output(Trip)
    assert isinstance(model.invoke("Hi"), Trip)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_bound_tools_are_called_and_answered(actor, use_responses_api):
    settings = {"model": "m", "api_key": "one", "max_retries": 0, "use_responses_api": use_responses_api}
    model = ChatOpenAI(base_url=f"{actor.url}/v1", **settings).bind_tools([weather])
    question = HumanMessage("Weather?")
    actor.says(CALLS)
    first, *others = model.stream([question])
    for answer in (model.invoke([question]), sum(others, first)):
        assert (answer.text, [call["args"] for call in answer.tool_calls]) == ("Let me look.", [OSLO, ROME])
        actor.says("Rain.")
        assert model.invoke([question, answer, *map(weather.invoke, answer.tool_calls)]).text == "Rain."
        assert actor.prompt().endswith(
            "</tool_call></s><s>tool:1 wet in Oslo</s><s>tool:2 wet in Rome 聪</s><s>assistant:"
        )
