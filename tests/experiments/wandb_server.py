"""A stand-in for W&B's server, on loopback."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FIXED_RESPONSES = {
    "createAgent": {"agent": {"id": "g"}},
    "createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}},
    "createRunFiles": {"files": [], "uploadHeaders": []},
    "upsertView": {
        "view": {"id": "v", "name": "nw-abc-v", "displayName": "view", "updatedAt": "2020-01-01T00:00:00"},
        "inserted": True,
    },
    "viewer": {"id": "u", "entity": "team", "username": "user"},
}


class MockWandbHandler(BaseHTTPRequestHandler):
    """The part of W&B's GraphQL API that a run, an agent and a workspace use."""

    def describe_stored_run(self, run_id):
        history_lines = self.server.history_lines
        if not history_lines:
            return None
        line_counts = {"historyLineCount": len(history_lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(history_lines[-1:]), "eventsTail": "[]"}
        run = {"id": "1", "name": run_id, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        return run | line_counts | tails

    def store_history(self, request):
        """Write the lines at their offset, over any that are there."""
        chunk = request.get("files", {}).get("wandb-history.jsonl")
        if chunk:
            self.server.history_lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]

    def create_response_data(self, query, variables):
        if "agentHeartbeat" in query:
            commands = [self.server.agent_commands.pop()] if self.server.agent_commands else []
            return {"agentHeartbeat": {"agent": {"id": "g"}, "commands": json.dumps(commands)}}
        if "query ArtifactType" in query:
            return {"project": None}
        if "RunResumeStatus" in query:
            return {"model": {"bucket": self.describe_stored_run(variables["name"])}}
        if "sweep(" in query:
            sweep = {"id": "s", "name": "s", "state": "RUNNING", "config": self.server.sweep_config}
            return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}

        data = {name: response for name, response in FIXED_RESPONSES.items() if re.search(rf"\b{name}\s*[({{]", query)}
        if "upsertBucket" in query:
            project = {"name": variables.get("project"), "entity": {"name": "team"}}
            bucket = {"id": "1", "name": variables.get("name"), "displayName": "run", "project": project}
            data["upsertBucket"] = {"bucket": bucket}
        return data

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.request_bodies.append(body.decode(errors="replace"))
        data = {}
        if self.path == "/graphql":
            request = json.loads(body)
            data = self.create_response_data(request["query"], request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            self.store_history(json.loads(body))

        response = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass


@contextmanager
def start_wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockWandbHandler) as server:
        server.request_bodies = []
        server.history_lines = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
