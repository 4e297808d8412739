"""A loopback stand-in for the Hugging Face Hub's dataset API, for the real, unpatched clients.

It keeps everything in memory, and of a card it checks only the licence. Its routes and reply fields are what
the clients were seen to need; its rules imitate the Hub's documentation. `reset` lists what a test can set.
"""

import base64
import fnmatch
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

LFS_EXT = (".parquet", ".tar", ".zip", ".zst", ".arrow", ".bin")
LICENCES = ("mit", "apache-2.0", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "other", "unknown")
DATE = "2027-01-01T00:00:00.000Z"
PACKET = 1 << 19
R = r"(?P<repo>[^/]+/[^/]+)"
API = "/api/datasets/" + R
ROUTES = [
    ("POST", "/api/repos/create", "create"),
    ("DELETE", "/api/repos/delete", "delete_repo"),
    ("GET", "/api/whoami-v2", "whoami"),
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
    ("POST", API + "/branch/(?P<name>[^/]+)", "branch"),
    ("DELETE", API + "/(?P<kind>tag|branch)/(?P<name>[^/]+)", "delete_ref"),
    ("GET", API + "/refs", "refs"),
    ("GET", API + "/commits/(?P<rev>[^/]+)", "history"),
    ("POST", API + "/discussions", "new_pull"),
    ("GET", API + "/discussions", "pulls"),
    ("GET", API + r"/discussions/(?P<num>\d+)", "pull"),
    ("POST", API + r"/discussions/(?P<num>\d+)/status", "pull_status"),
    ("POST", API + r"/discussions/(?P<num>\d+)/merge", "merge"),
    ("POST", API + "/super-squash/(?P<rev>[^/]+)", "squash"),
    ("GET", API + "/lfs-files", "lfs_files"),
    ("POST", API + "/lfs-files/batch", "delete_lfs"),
    ("GET", "/datasets/" + R + "/resolve/(?P<rev>[^/]+)/(?P<path>.+)", "resolve"),
    ("GET", r"/cdn/(?P<oid>\w+)", "cdn"),
]


class Refusal(Exception):
    def __init__(self, status, msg, code=None, headers=None, **body):
        h = {"X-Error-Message": msg, **({"X-Error-Code": code} if code else {}), **(headers or {})}
        self.reply = (status, {"error": msg, **body}, h)


def git_oid(b):
    return hashlib.sha1(b"blob %d\0" % len(b) + b).hexdigest()


def card_fault(text):
    named = re.search(r"^license: *['\"]?([^'\"\n]+)", text, re.M)
    return named and named[1] not in LICENCES and f'"license" must be one of [{", ".join(LICENCES)}]'


def new_repo(sha, files):
    return {"branches": {"main": sha}, "tags": {}, "pulls": [], "commits": {sha: files}, "parents": {}}


def advance(r, ref, files, parent):
    """A new commit at the head of a branch or a pull request."""
    sha = git_oid(f"{parent}{time.monotonic_ns()}".encode())
    r["commits"][sha], r["parents"][sha], r["branches"][ref] = files, parent, sha
    return sha


class Link:
    """One direction of a line that all connections share."""

    def __init__(self, bytes_per_second):
        self.rate, self.free_at, self.lock = bytes_per_second, 0, threading.Lock()

    def carry(self, size):
        with self.lock:
            # A thread that wakes a moment late finds its bytes in a buffer, as it would on a real line.
            self.free_at = done = max(self.free_at, time.monotonic() - 0.02) + size / self.rate
        time.sleep(max(0, done - time.monotonic()))


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # a connection that finds the queue full is tried again only after a second


class LoopbackHub:
    def __init__(self, port=0):
        self.reset()
        self.lock = threading.RLock()
        self.srv = Server(("127.0.0.1", port), Handler)
        self.srv.hub = self
        self.srv.handle_error = lambda *_: None  # clients are killed on purpose
        self.url = f"http://127.0.0.1:{self.srv.server_port}"

    def reset(self):
        self.repos, self.blobs, self.parts = {}, {}, {}  # a repo can be set "private" or "gated"
        self.log = []  # (route, method, url, status, range header, bytes in, bytes out)
        # route -> [None | (status, headers[, reason]) | "drop" (apply, then hang up) | "hang" | "short"]
        self.faults = {}
        self.choose_fault = lambda route: None  # for the requests that `faults` has none for
        self.hooks = {}  # route -> what to call after it
        self.latency = 0
        self.up = self.down = None  # a `Link` for each direction
        self.down_until = 0  # a time.time() before which every reply is 503
        self.token = None  # guards writes, and private and gated repos
        self.guests = {}  # by token, the names of users who may write to their own pull requests only
        self.signature = "secret0"  # changing it expires every signed URL
        self.allowance_spent = False  # downloads get 402
        self.quota = None  # the bytes that uploads may bring all blobs to
        self.page, self.chunk = 1000, None  # entries in a page of a listing, and bytes in a part of an upload
        self.cas, self.xet_v2 = None, False  # "local:///dir" lets Xet uploads run
        self.absent_routes = set()  # which answer 501, as those of pull requests do on KohakuHub
        self.deletes_request_refs = False  # the Hub is known to do that only on its pages

    def start(self):
        threading.Thread(target=self.srv.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        self.srv.shutdown()
        self.srv.server_close()

    def put(self, repo, changes):
        """Commit as someone else would: bytes by path, or None to delete."""
        r = self.repos.setdefault(repo, new_repo("0" * 40, {}))
        head = r["branches"]["main"]
        files = r["commits"][head] | {
            path: data is not None and self.stored(path, data) for path, data in changes.items()
        }
        advance(r, "main", {path: file for path, file in files.items() if file}, head)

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

    def commits(self, repo, rev=None):
        """What a branch has pointed to, oldest first. A merge is one step."""
        r, sha, _ = self.at(repo, rev)
        found = [sha]
        while parent := r["parents"].get(found[0]):
            found.insert(0, parent)
        return found

    def check_token(self, q, route, repo):
        writes = q.command in ("POST", "DELETE") and route not in ("paths_info", "verify", "complete")
        r, given = self.repos.get(repo, {}), q.headers.get("Authorization")
        if self.user(q) != "local":
            if writes and not self.guest_may(q, route, r):
                raise Refusal(403, "Forbidden: pass `create_pr=1` as a query parameter to create a Pull Request")
        elif self.token and given != f"Bearer {self.token}":
            if writes or r.get("private"):
                raise Refusal(401, f"Invalid credentials: {given}")
            if r.get("gated") and route == "resolve":  # a gated repo's listing is open to all
                why = "you are not in the authorized list" if given else "you must be authenticated to access it"
                raise Refusal(403 if given else 401, f"Access to dataset {repo} is restricted and {why}.", "GatedRepo")
        if route == "cdn" and q.headers.get("Host", "").startswith("localhost") and q.headers.get("Authorization"):
            raise Refusal(400, "a token reached the CDN")

    def user(self, q):
        return self.guests.get(q.headers.get("Authorization", "").removeprefix("Bearer "), "local")

    def guest_may(self, q, route, r):
        place = unquote(q.json().get("ref", {}).get("name", "") if route == "batch" else q.path)
        named = re.search(r"(?:refs/pr|discussions)/(\d+)", place)
        is_own_request = named and route != "merge" and r["pulls"][int(named[1]) - 1]["author"]["name"] == self.user(q)
        return is_own_request or route in ("validate", "new_pull") or q.query.get("create_pr") == ["1"]

    def r_whoami(self, q):
        return 200, {"name": self.user(q)}, {}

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
        self.repos[repo] = new_repo(git_oid(repo.encode()), {".gitattributes": self.regular(attrs)})
        self.repos[repo]["private"] = j.get("private", j.get("visibility") == "private")
        return 200, {"url": url}, {}

    def r_delete_repo(self, q):
        self.at(repo := f"{q.json()['organization']}/{q.json()['name']}")
        del self.repos[repo]
        return 200, {}, {}

    def is_tracked(self, files, path):
        """Whether a revision's `.gitattributes` sends that path to large-file storage."""
        rules = self.blobs[files[".gitattributes"]["key"]].decode().splitlines() if ".gitattributes" in files else []
        return any(fnmatch.fnmatch(path, rule.split()[0]) for rule in rules if "filter=lfs" in rule)

    def r_validate(self, q):
        if fault := card_fault(q.json()["content"]):
            return 400, {"errors": [{"message": fault}], "warnings": []}, {}
        return 200, {}, {}

    def r_preupload(self, q, repo, rev):
        files, out = self.at(repo, rev)[2], []
        for f in q.json()["files"]:
            big = f["path"].endswith(LFS_EXT) or f["size"] > 10_000_000 or b"\0" in base64.b64decode(f["sample"])
            big = big or self.is_tracked(files, f["path"])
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
        out, coming = [], sum(o["size"] for o in q.json()["objects"] if o["oid"] not in self.blobs)
        if self.quota is not None and sum(map(len, self.blobs.values())) + coming > self.quota:
            raise Refusal(403, "Private repository storage limit reached, please upgrade your plan")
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
        files, added_large = dict(files), []
        for line in q.body.splitlines():
            j = json.loads(line)
            k, v = j["key"], j["value"]
            if k == "header" and not head.startswith(v.get("parentCommit", "")):
                raise Refusal(412, "The branch was updated since you opened this page. Please refresh and try again.")
            if k == "file":
                content = base64.b64decode(v["content"])
                if v["path"] == "README.md" and (fault := card_fault(content.decode(errors="replace"))):
                    raise Refusal(400, fault)
                files[v["path"]] = self.regular(content)
            elif k == "lfsFile":
                oid = v["oid"]
                if oid not in self.blobs and not self.cas:  # with a CAS the bytes are out of our sight
                    raise Refusal(400, "LFS pointer pointed to a file that does not exist")
                size = v["size"] if "size" in v else self.large_files(repo)[oid]["size"]  # copies carry no size
                ptr = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {size}\n".encode()
                big = (
                    {"xetHash": oid}
                    if v["algo"] == "xet"
                    else {"lfs": {"oid": oid, "size": size, "pointerSize": len(ptr)}}
                )
                files[v["path"]] = {"key": oid, "oid": git_oid(ptr), "size": size, **big}
                added_large.append(v["path"])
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
        untracked = [p for p in added_large if not p.endswith(LFS_EXT) and not self.is_tracked(files, p)]
        if untracked:  # the Hub appends a rule for each by itself
            rules = self.blobs[files[".gitattributes"]["key"]] if ".gitattributes" in files else b""
            rules += "".join(f"{p} filter=lfs diff=lfs merge=lfs -text\n" for p in untracked).encode()
            files[".gitattributes"] = self.regular(rules)
        reply, page = {}, f"{self.url}/datasets/{repo}"
        if q.query.get("create_pr") == ["1"]:
            num = self.open_pull(q, repo, json.loads(q.body.splitlines()[0])["value"]["summary"])
            rev, reply["pullRequestUrl"] = f"refs/pr/{num}", f"{page}/discussions/{num}"
        elif rev.startswith("refs/pr/"):
            self.pull_still_open(repo, rev.removeprefix("refs/pr/"))
        sha = advance(r, rev, files, head)
        return 200, {**reply, "commitOid": sha, "commitUrl": f"{page}/commit/{sha}"}, {}

    def open_pull(self, q, repo, title):
        r, sha, _ = self.at(repo)
        num = len(r["pulls"]) + 1
        pull = {"num": num, "title": title, "status": "open", "isPullRequest": True, "createdAt": DATE, "events": []}
        pull |= {"author": {"name": self.user(q)}, "repo": {"name": repo, "type": "dataset"}}
        r["pulls"].append(pull | {"changes": {"base": "refs/heads/main"}, "from": sha})
        r["branches"][f"refs/pr/{num}"] = sha
        return num

    def pull_still_open(self, repo, num):
        if (pull := self.at(repo)[0]["pulls"][int(num) - 1])["status"] not in ("open", "draft"):
            raise Refusal(400, f"This pull request is {pull['status']}")
        return pull

    def merged(self, repo, num):
        """Main's files with a pull request's changes, and the paths that both have changed."""
        r, _, main = self.at(repo)
        base, theirs = r["commits"].get(r["pulls"][int(num) - 1]["from"], {}), self.at(repo, f"refs/pr/{num}")[2]
        changes = {p: theirs.get(p) for p in {*base, *theirs} if base.get(p) != theirs.get(p)}
        conflicts = sorted(p for p, file in changes.items() if main.get(p) not in (base.get(p), file))
        return {p: file for p, file in (main | changes).items() if file}, conflicts

    def r_new_pull(self, q, repo):
        num = self.open_pull(q, repo, q.json()["title"])
        self.repos[repo]["pulls"][-1]["status"] = "draft"  # as `create_pull_request` documents
        return 200, {"num": num}, {}

    def r_pulls(self, q, repo):
        wanted = q.query.get("status", ["all"])[0]
        kinds = {"draft": "open", "open": "open", "merged": "closed", "closed": "closed"}
        pulls = [pull for pull in self.at(repo)[0]["pulls"] if wanted in ("all", kinds[pull["status"]])]
        return 200, {"count": len(pulls), "start": 0, "discussions": pulls}, {}

    def r_pull(self, q, repo, num):
        r = self.at(repo)[0]
        conflicts = self.merged(repo, num)[1] if f"refs/pr/{num}" in r["branches"] else []
        return 200, r["pulls"][int(num) - 1] | {"filesWithConflicts": conflicts}, {}

    def r_pull_status(self, q, repo, num):
        self.pull_still_open(repo, num)["status"] = q.json()["status"]
        return 200, {"newStatus": {"id": "1", "type": "status-change", "createdAt": DATE, "data": q.json()}}, {}

    def r_merge(self, q, repo, num):
        pull, (files, conflicts) = self.pull_still_open(repo, num), self.merged(repo, num)
        if pull["status"] == "draft":
            raise Refusal(400, "A draft pull request cannot be merged")
        if conflicts:
            raise Refusal(400, f"This pull request has conflicts: {', '.join(conflicts)}")
        r, head, _ = self.at(repo)
        pull["status"], pull["changes"]["mergeCommitId"] = "merged", advance(r, "main", files, head)
        return 200, {}, {}

    def r_history(self, q, repo, rev):
        fields = {"authors": [], "date": DATE, "title": "", "message": ""}
        return 200, [{"id": sha, **fields} for sha in reversed(self.commits(repo, rev))], {}

    def r_squash(self, q, repo, rev):
        """Tags, other branches and pull requests keep their commits, and large files stay stored."""
        r, _, files = self.at(repo, rev)
        advance(r, rev, files, None)
        kept = {sha for ref in (*r["branches"], *r["tags"]) for sha in self.commits(repo, ref)}
        r["squashed"] = self.large_files(repo)
        r["commits"] = {sha: files for sha, files in r["commits"].items() if sha in kept}
        return 200, {}, {}

    def large_files(self, repo):
        """Every one that the repo stores, by its hash."""
        r = self.at(repo)[0]
        found = r.get("squashed", {}) | {
            f["key"]: {"fileOid": f["key"], "oid": f["oid"], "size": f["size"], "filename": path, "pushedAt": DATE}
            for files in r["commits"].values()
            for path, f in files.items()
            if f["key"] != f["oid"]
        }
        return {key: file for key, file in found.items() if key in self.blobs or self.cas}

    def r_lfs_files(self, q, repo):
        return 200, list(self.large_files(repo).values()), {}

    def r_delete_lfs(self, q, repo):
        gone = q.json()["deletions"]
        for key in gone["sha"]:
            self.blobs.pop(key, None)
        if gone["rewriteHistory"]:  # a commit that loses a file gets another id
            r, renamed = self.at(repo)[0], {}
            for sha, files in list(r["commits"].items()):
                kept = {path: file for path, file in files.items() if file["key"] not in gone["sha"]}
                if kept != files:
                    renamed[sha] = git_oid(sha.encode())
                    r["commits"][renamed[sha]] = kept
                    del r["commits"][sha]
            r["parents"] = {renamed.get(sha, sha): renamed.get(old, old) for sha, old in r["parents"].items()}
            for kind in ("branches", "tags"):
                r[kind] = {name: renamed.get(sha, sha) for name, sha in r[kind].items()}
            for pull in r["pulls"]:
                pull["from"] = renamed.get(pull["from"], pull["from"])
        return 200, {}, {}

    def r_info(self, q, repo, rev):
        r, sha, files = self.at(repo, rev)
        info = {"id": repo, "sha": sha, "private": bool(r.get("private")), "gated": r.get("gated", False) and "manual"}
        info["usedStorage"] = sum(file["size"] for file in self.large_files(repo).values())
        return 200, info | {"siblings": [{"rfilename": p} for p in sorted(files)]}, {}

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

    def r_branch(self, q, repo, name):
        r, sha, _ = self.at(repo, q.json().get("startingPoint"))
        if name in r["branches"]:
            raise Refusal(409, "Reference already exists")
        r["branches"][name] = sha
        return 200, {}, {}

    def r_delete_ref(self, q, repo, kind, name):
        if name.startswith("refs/pr/") and not self.deletes_request_refs:
            raise Refusal(400, f"Invalid reference for a branch: {name}")
        if not self.at(repo)[0]["tags" if kind == "tag" else "branches"].pop(name, None):
            raise Refusal(404, "Invalid rev id", "RevisionNotFound")
        return 200, {}, {}

    def r_refs(self, q, repo):
        r, refs = self.at(repo)[0], {"branches": [], "tags": [], "converts": [], "pullRequests": []}
        for kind, folder in (("branches", "heads"), ("tags", "tags")):
            for name, sha in r[kind].items():
                if name.startswith("refs/pr/"):
                    refs["pullRequests"].append({"name": name[8:], "ref": name, "targetCommit": sha})
                else:
                    refs[kind].append({"name": name, "ref": f"refs/{folder}/{name}", "targetCommit": sha})
        return 200, refs, {}

    def r_resolve(self, q, repo, rev, path):
        _, sha, files = self.at(repo, rev)
        h = {"X-Repo-Commit": sha}
        f = files.get(path)
        if f is None:
            raise Refusal(404, "Entry not found", "EntryNotFound", h)
        if self.allowance_spent:
            raise Refusal(402, "You have used up your 30-day download allowance", "EgressLimitReached")
        if f["key"] == f["oid"]:
            status, body, more = self.content(q, f["key"])
            return status, body, {**h, **more}
        signed = f"{self.url.replace('127.0.0.1', 'localhost')}/cdn/{f['key']}?Signature={self.signature}"
        if "Range" in q.headers:  # it then serves that range alone
            signed += f"&range={quote(q.headers['Range'])}"
        return 302, b"", {**h, "Location": signed, "X-Linked-Etag": f'"{f["key"]}"', "X-Linked-Size": f["size"]}

    def r_cdn(self, q, oid):
        if q.query.get("Signature") != [self.signature]:
            raise Refusal(403, "Request has expired")
        if q.query.get("range", [q.headers.get("Range")]) != [q.headers.get("Range")]:
            raise Refusal(403, "Auth failed: invalid range")
        if oid not in self.blobs:
            raise Refusal(404, "No such key")
        return self.content(q, oid)

    def content(self, q, oid):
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

    def receive(self, size):
        if not self.server.hub.up:
            return self.rfile.read(size)
        parts = []
        for start in range(0, size, PACKET):
            parts.append(self.rfile.read(min(PACKET, size - start)))
            self.server.hub.up.carry(len(parts[-1]))
        return b"".join(parts)

    def transmit(self, body):
        link = self.server.hub.down
        for start in range(0, len(body), PACKET):
            part = memoryview(body)[start : start + PACKET]
            if link:
                link.carry(len(part))
            self.wfile.write(part)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.receive(int(self.headers.get("Content-Length", 0)))
        out = []
        while n := int(self.rfile.readline(), 16):
            out.append(self.receive(n))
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
                    fault = hub.faults[name].pop(0) if hub.faults.get(name) else hub.choose_fault(name)
                    try:
                        if time.time() < hub.down_until:
                            raise Refusal(503, "Service unavailable")
                        if isinstance(fault, tuple):
                            raise Refusal(fault[0], fault[2] if fault[2:] else "injected", headers=fault[1])
                        if name in hub.absent_routes:
                            raise Refusal(501, "Not implemented")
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
            self.transmit(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve
