"""A loopback stand-in for the Hugging Face Hub's dataset API, for the real, unpatched clients.

It keeps everything in memory and validates no YAML. Its routes and reply fields are what the clients
were seen to need; its rules imitate the Hub's documentation. `faults` injects errors, `log` lists
requests, `latency` delays each reply, `token` guards writes and private repos, `hooks` run after a route,
and `cas = "local:///dir"` lets Xet uploads run.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

LFS_EXT = (".parquet", ".tar", ".zip", ".zst", ".arrow", ".bin")
R = r"(?P<repo>[^/]+/[^/]+)"
API = "/api/datasets/" + R
ROUTES = [
    ("POST", "/api/repos/create", "create"),
    ("POST", "/api/validate-yaml", "validate"),
    ("POST", API + "/preupload/(?P<rev>[^/]+)", "preupload"),
    ("POST", "/datasets/" + R + r"\.git/info/lfs/objects/batch", "batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)(?:/(?P<part>\d+))?", "put"),
    ("POST", "/lfs/verify", "verify"),
    ("POST", r"/lfs/(?P<oid>\w+)", "complete"),
    ("GET", API + "/xet-write-token/(?P<rev>[^/]+)", "xet_token"),
    ("POST", API + "/commit/(?P<rev>[^/]+)", "commit"),
    ("GET", API + "(?:/revision/(?P<rev>[^/]+))?", "info"),
    ("GET", API + "/tree/(?P<rev>[^/]+)(?:/(?P<path>.*))?", "tree"),
    ("POST", API + "/paths-info/(?P<rev>[^/]+)", "paths_info"),
    ("POST", API + "/tag/(?P<rev>[^/]+)", "tag"),
    ("GET", API + "/refs", "refs"),
    ("GET", "/datasets/" + R + "/resolve/(?P<rev>[^/]+)/(?P<path>.+)", "resolve"),
    ("GET", r"/cdn/(?P<oid>\w+)", "cdn"),
]


class Refusal(Exception):
    def __init__(self, status, msg, code=None, headers=None, **body):
        h = {"X-Error-Message": msg, **({"X-Error-Code": code} if code else {}), **(headers or {})}
        self.reply = (status, {"error": msg, **body}, h)


def git_oid(b):
    return hashlib.sha1(b"blob %d\0" % len(b) + b).hexdigest()


class LoopbackHub:
    def __init__(self, port=0, page=1000, chunk=None):
        self.repos, self.blobs, self.parts = {}, {}, {}
        self.log = []  # (route, method, url, status, range header, bytes in, bytes out)
        self.faults = {}  # route -> [None | (status, headers) | "drop" (apply, then hang up) | "hang" | "short"]
        self.hooks, self.latency, self.token = {}, 0, None
        self.page, self.chunk, self.cas, self.xet_v2 = page, chunk, None, False
        self.lock = threading.RLock()
        self.srv = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.srv.hub = self
        self.srv.handle_error = lambda *_: None  # clients are killed on purpose
        self.url = f"http://127.0.0.1:{self.srv.server_port}"

    def start(self):
        threading.Thread(target=self.srv.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        self.srv.shutdown()
        self.srv.server_close()

    def put(self, repo, changes):
        """Commit as someone else would: bytes by path, or None to delete."""
        r = self.repos.setdefault(repo, {"branches": {"main": "0" * 40}, "tags": {}, "commits": {"0" * 40: {}}})
        head = r["branches"]["main"]
        files = r["commits"][head] | {
            path: data is not None and self.stored(path, data) for path, data in changes.items()
        }
        r["branches"]["main"] = sha = git_oid(f"{head}{time.monotonic_ns()}".encode())
        r["commits"][sha] = {path: file for path, file in files.items() if file}

    def put_folder(self, repo, folder):
        self.put(repo, {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()})

    def stored(self, path, data):
        if not path.endswith((*LFS_EXT, ".db")):
            return self.regular(data)
        self.blobs[oid := hashlib.sha256(data).hexdigest()] = data
        lfs = {"oid": oid, "size": len(data), "pointerSize": 130}
        return {"key": oid, "oid": git_oid(oid.encode()), "size": len(data), "lfs": lfs}

    def files(self, repo, rev=None):
        return {path: self.blobs[file["key"]] for path, file in self.at(repo, rev)[2].items()}

    def commits(self, repo):
        return list(self.repos[repo]["commits"])

    def check_token(self, q, route, repo):
        writes = q.command == "POST" and route not in ("paths_info", "verify", "complete")
        guarded = writes or self.repos.get(repo, {}).get("private")
        if self.token and guarded and q.headers.get("Authorization") != f"Bearer {self.token}":
            raise Refusal(401, f"Invalid credentials: {q.headers.get('Authorization')}")
        if route == "cdn" and q.headers.get("Host", "").startswith("localhost") and q.headers.get("Authorization"):
            raise Refusal(400, "a token reached the CDN")

    def at(self, repo, rev=None):
        r = self.repos.get(repo)
        if r is None:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        rev = rev or "main"
        sha = r["branches"].get(rev) or r["tags"].get(rev) or rev
        if sha not in r["commits"]:
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return r, sha, r["commits"][sha]

    def entries(self, files):
        out = {}
        for p, f in files.items():
            out[p] = {"type": "file", "path": p, **{k: v for k, v in f.items() if k != "key"}}
            while "/" in p:
                p = p.rsplit("/", 1)[0]
                out[p] = {"type": "directory", "path": p, "oid": git_oid(p.encode())}
        return dict(sorted(out.items()))

    def regular(self, data):
        self.blobs[git_oid(data)] = data
        return {"key": git_oid(data), "oid": git_oid(data), "size": len(data)}

    def r_create(self, q):
        j = q.json()
        repo = f"{j['organization']}/{j['name']}"
        url = f"{self.url}/datasets/{repo}"
        if repo in self.repos:
            raise Refusal(409, "You already created this dataset repo", url=url)
        attrs = "".join(f"*{e} filter=lfs diff=lfs merge=lfs -text\n" for e in LFS_EXT).encode()
        sha = git_oid(repo.encode())
        self.repos[repo] = {
            "branches": {"main": sha},
            "tags": {},
            "commits": {sha: {".gitattributes": self.regular(attrs)}},
        }
        self.repos[repo]["private"] = j.get("private", j.get("visibility") == "private")
        return 200, {"url": url}, {}

    def r_validate(self, q):
        return 200, {}, {}

    def r_preupload(self, q, repo, rev):
        files, out = self.at(repo, rev)[2], []
        for f in q.json()["files"]:
            big = f["path"].endswith(LFS_EXT) or f["size"] > 10_000_000 or b"\0" in base64.b64decode(f["sample"])
            ignored = ".gitignore" in files and f["path"].encode() in self.blobs[files[".gitignore"]["key"]].split()
            e = {
                "path": f["path"],
                "uploadMode": ("xet" if self.xet_v2 else "lfs") if big else "regular",
                "shouldIgnore": ignored,
            }
            if old := files.get(f["path"]):
                e["xetHash" if "xetHash" in old else "oid"] = old["key"]
            out.append(e)
        return 200, {"files": out}, {}

    def r_batch(self, q, repo):
        out = []
        for o in q.json()["objects"]:
            if o["oid"] not in self.blobs:
                up = {"href": f"{self.url}/lfs/{o['oid']}"}
                if self.chunk and o["size"] > self.chunk:
                    n = -(-o["size"] // self.chunk)
                    up["header"] = {
                        "chunk_size": str(self.chunk),
                        **{str(i): f"{up['href']}/{i}" for i in range(1, n + 1)},
                    }
                o["actions"] = {"upload": up, "verify": {"href": f"{self.url}/lfs/verify"}}
            out.append(o)
        return 200, {"objects": out}, {}

    def store(self, oid, data):
        if hashlib.sha256(data).hexdigest() != oid:
            raise Refusal(400, "sha256 mismatch")
        self.blobs[oid] = data
        return 200, {}, {}

    def r_put(self, q, oid, part):
        if part is None:
            return self.store(oid, q.body)
        self.parts[oid, int(part)] = q.body
        return 200, {}, {"ETag": f'"{part}"'}

    def r_complete(self, q, oid):
        return self.store(oid, b"".join(self.parts.pop((oid, p["partNumber"])) for p in q.json()["parts"]))

    def r_verify(self, q):
        if q.json()["oid"] not in self.blobs:
            raise Refusal(404, "no such object")
        return 200, {}, {}

    def r_xet_token(self, q, repo, rev):
        if not self.cas:
            raise Refusal(404, "no xet here")
        return (
            200,
            {"casUrl": self.cas, "accessToken": "t", "exp": 2**32},
            {"X-Xet-Cas-Url": self.cas, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**32},
        )

    def r_commit(self, q, repo, rev):
        r, head, files = self.at(repo, rev)
        if rev not in r["branches"]:
            raise Refusal(404, "not a branch", "RevisionNotFound")
        files = dict(files)
        for line in q.body.splitlines():
            j = json.loads(line)
            k, v = j["key"], j["value"]
            if k == "header" and not head.startswith(v.get("parentCommit", "")):
                raise Refusal(412, "The branch was updated since you opened this page. Please refresh and try again.")
            if k == "file":
                files[v["path"]] = self.regular(base64.b64decode(v["content"]))
            elif k == "lfsFile":
                oid = v["oid"]
                if oid not in self.blobs and not self.cas:  # with a CAS the bytes are out of our sight
                    raise Refusal(400, "LFS pointer pointed to a file that does not exist")
                size = v["size"] if "size" in v else len(self.blobs[oid])  # copies carry no size
                ptr = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n".encode()
                big = (
                    {"xetHash": oid}
                    if v["algo"] == "xet"
                    else {"lfs": {"oid": oid, "size": size, "pointerSize": len(ptr)}}
                )
                files[v["path"]] = {"key": oid, "oid": git_oid(ptr), "size": size, **big}
            elif k in ("deletedFile", "deletedFolder"):
                gone = [
                    p
                    for p in files
                    if (p == v["path"] if k == "deletedFile" else p.startswith(v["path"].rstrip("/") + "/"))
                ]
                if not gone:
                    raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
                for p in gone:
                    del files[p]
        sha = git_oid(head.encode() + q.body)
        r["commits"][sha], r["branches"][rev] = files, sha
        return 200, {"commitOid": sha, "commitUrl": f"{self.url}/datasets/{repo}/commit/{sha}"}, {}

    def r_info(self, q, repo, rev):
        _, sha, files = self.at(repo, rev)
        return 200, {"id": repo, "sha": sha, "siblings": [{"rfilename": p} for p in sorted(files)]}, {}

    def r_tree(self, q, repo, rev, path):
        all_ = self.entries(self.at(repo, rev)[2])
        path = (path or "").strip("/")
        if path and all_.get(path, {}).get("type") != "directory":
            raise Refusal(404, "path does not exist", "EntryNotFound")
        pre = path + "/" if path else ""
        rec = q.query.get("recursive", [""])[0].lower() in ("true", "1")
        rows = [e for p, e in all_.items() if p.startswith(pre) and (rec or "/" not in p[len(pre) :])]
        c = int(q.query.get("cursor", [0])[0])
        nxt = f'<{self.url}{urlsplit(q.path).path}?recursive={rec}&cursor={c + self.page}>; rel="next"'
        return 200, rows[c : c + self.page], {"Link": nxt} if c + self.page < len(rows) else {}

    def r_paths_info(self, q, repo, rev):
        all_ = self.entries(self.at(repo, rev)[2])
        return 200, [all_[p] for p in parse_qs(q.body.decode()).get("paths", []) if p in all_], {}

    def r_tag(self, q, repo, rev):
        r, sha, _ = self.at(repo, rev)
        if q.json()["tag"] in r["tags"]:
            raise Refusal(409, "Tag reference exists already")
        r["tags"][q.json()["tag"]] = sha
        return 200, {}, {}

    def r_refs(self, q, repo):
        r = self.at(repo)[0]

        def refs(kind, folder):
            return [{"name": n, "ref": f"refs/{folder}/{n}", "targetCommit": s} for n, s in r[kind].items()]

        return 200, {"branches": refs("branches", "heads"), "tags": refs("tags", "tags"), "converts": []}, {}

    def r_resolve(self, q, repo, rev, path):
        _, sha, files = self.at(repo, rev)
        h = {"X-Repo-Commit": sha}
        f = files.get(path)
        if f is None:
            raise Refusal(404, "Entry not found", "EntryNotFound", h)
        if f["key"] != f["oid"]:
            return (
                302,
                b"",
                {
                    **h,
                    "Location": f"{self.url.replace('127.0.0.1', 'localhost')}/cdn/{f['key']}",
                    "X-Linked-Etag": f'"{f["key"]}"',
                    "X-Linked-Size": f["size"],
                },
            )
        status, body, more = self.r_cdn(q, f["key"])
        return status, body, {**h, **more}

    def r_cdn(self, q, oid):
        data, h = self.blobs[oid], {"ETag": f'"{oid}"', "Accept-Ranges": "bytes"}
        m = re.fullmatch(r"bytes=(\d*)-(\d*)", q.headers.get("Range", ""))
        if not m:
            return 200, data, h
        n = len(data)
        a, b = (int(m[1]), min(int(m[2] or n), n - 1)) if m[1] else (max(0, n - int(m[2])), n - 1)
        if a >= n:
            return 416, b"", {"Content-Range": f"bytes */{n}"}
        return 206, data[a : b + 1], {**h, "Content-Range": f"bytes {a}-{b}/{n}"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *a):
        pass

    def json(self):
        return json.loads(self.body)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        out = []
        while n := int(self.rfile.readline(), 16):
            out.append(self.rfile.read(n))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(out)

    def serve(self):
        hub, u = self.server.hub, urlsplit(self.path)
        self.body, self.query = self.read_body(), parse_qs(u.query)
        method = "GET" if self.command == "HEAD" else self.command
        name, fault, reply = "?", None, (404, {"error": "no route"}, {})
        for m, pat, route in ROUTES:
            if m == method and (hit := re.fullmatch(pat, u.path)):
                name = route
                with hub.lock:
                    fault = hub.faults[name].pop(0) if hub.faults.get(name) else None
                    try:
                        if isinstance(fault, tuple):
                            raise Refusal(fault[0], fault[2] if fault[2:] else "injected", headers=fault[1])
                        hub.check_token(self, name, hit.groupdict().get("repo"))
                        reply = getattr(hub, "r_" + name)(
                            self, **{k: v and unquote(v) for k, v in hit.groupdict().items()}
                        )
                    except Refusal as e:
                        reply = e.reply
                if hook := hub.hooks.get(name):
                    hook()
                break
        status, body, headers = reply
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), {**headers, "Content-Type": "application/json"}
        hub.log.append((name, self.command, self.path, status, self.headers.get("Range"), len(self.body), len(body)))
        time.sleep(3 if fault == "hang" else hub.latency)
        if fault == "short":
            body = body[: len(body) // 2]
        if fault in ("drop", "hang"):
            self.close_connection = True
            return
        self.send_response(status)
        for k, v in {**headers, "Content-Length": len(body)}.items():
            self.send_header(k, str(v))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve
