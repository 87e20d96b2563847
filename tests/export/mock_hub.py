"""As much of the Hub's HTTP interface as huggingface_hub needs to push and pull, in memory and on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = r"(?P<repo>[^/]+/[^/]+)"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        """For each repository, the files of each commit by its hash, oldest first."""
        self.private = set()

    def commit(self, repo, files):
        history = self.commits.setdefault(repo, {})
        history[sha := hashlib.sha1(f"{repo}{len(history)}".encode()).hexdigest()] = files
        return sha

    def at(self, repo, revision="main"):
        sha = list(self.commits[repo])[-1] if revision == "main" else revision
        return sha, self.commits[repo][sha]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.reply({}),
            f"/api/models/{REPO}(/revision/(?P<revision>.+))?": self.info,
            f"/api/models/{REPO}/tree/(?P<revision>.+)": self.tree,
            f"/api/models/{REPO}/preupload/main": self.preupload,
            f"/api/models/{REPO}/commit/main": self.commit,
            f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)": self.resolve,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                if "repo" in match.groupdict() and match["repo"] not in self.server.commits:
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return route(**{name: value for name, value in match.groupdict().items() if value})
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = answer

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def create(self):
        asked = json.loads(self.body)
        exists = (repo := f"{asked['organization']}/{asked['name']}") in self.server.commits
        if not exists:
            self.server.commit(repo, {})
            if asked.get("private") or asked.get("visibility") == "private":
                self.server.private.add(repo)
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def info(self, repo, revision="main"):
        sha, files = self.server.at(repo, revision)
        siblings = [{"rfilename": name} for name in files]
        self.reply({"id": repo, "sha": sha, "private": repo in self.server.private, "siblings": siblings})

    def tree(self, repo, revision):
        files = self.server.at(repo, revision)[1].items()
        self.reply([{"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for n, b in files])

    def preupload(self, repo):
        files = json.loads(self.body)["files"]
        self.reply({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})

    def commit(self, repo):
        files = dict(self.server.at(repo)[1])
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.server.commit(repo, files)
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha})

    def resolve(self, repo, revision, name):
        sha, files = self.server.at(repo, revision)
        if name not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        return self.reply(files[name], 200, {"X-Repo-Commit": sha, "ETag": hashlib.sha1(files[name]).hexdigest()})

    def log_message(self, *_):
        pass
