"""The OpenAPI description of the routes, with the very schemas that check their bodies."""

import re

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from adamk.runtime.http.apis.encoder import Json
from adamk.runtime.http.apis.table import ENDPOINTS, Generating
from adamk.version import __version__

_JSON: Json = {"application/json": {"schema": {"type": "object"}}}
_STREAM: Json = {"text/event-stream": {"schema": {"type": "string"}}}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi(app: FastAPI) -> Json:
    bodies = {each.path: (each.body,) if isinstance(each, Generating) else each.bodies for each in ENDPOINTS}
    references, definitions = models_json_schema(
        [(body, "validation") for own in bodies.values() for body in own], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {}
    for endpoint in ENDPOINTS:
        first, *others = (references[body, "validation"] for body in bodies[endpoint.path])
        request = {"application/json": {"schema": {"anyOf": [first, *others]} if others else first}}
        answer = _JSON | _STREAM if isinstance(endpoint, Generating) else _JSON
        operation = {
            "summary": endpoint.summary,
            "security": [{name: []} for name in _KEYS],
            "requestBody": {"required": True, "content": request},
            "responses": {
                "200": {"description": "The answer", "content": answer},
                "default": {"description": "An error", "content": _JSON},
            },
        }
        paths[endpoint.path] = {"post": operation}
    for route in app.routes:
        if isinstance(route, APIRoute):
            names = re.findall(r"\{(\w+)\}", route.path_format)
            parameters = [{"name": it, "in": "path", "required": True, "schema": {"type": "string"}} for it in names]
            responses = {"200": {"description": route.summary}}
            paths[route.path_format] = {
                "get": {"summary": route.summary, "parameters": parameters, "responses": responses}
            }
    return {
        "openapi": "3.1.0",
        "info": {"title": "adamk", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _KEYS},
    }
