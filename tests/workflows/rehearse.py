#!/usr/bin/env python3
"""Run the commands of the workflows' jobs, each job in a new container of the system that it names.

The event is a start by hand, so steps that publish are left out by their own conditions. Actions
are imitated, and one that is not known here is an error. Of a matrix, the first entry runs.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
# Kept between runs, so that a later job can be rehearsed alone.
ARTIFACTS = ROOT / "target" / "rehearsal"
ENGINE = "/var/run/docker.sock"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def evaluate(expression, context):
    """GitHub's expressions, as far as names, strings, comparisons and logic."""
    operators = {"&&": "and", "||": "or", "!": "not", "==": "==", "!=": "!=", "(": "(", ")": ")"}
    words = []
    for token in re.findall(r"'[^']*'|[\w.-]+|[=!]=|&&|\|\||\S", expression):
        if token.startswith("'"):
            words.append(repr(token[1:-1]))
        elif re.fullmatch(r"\w+\.[\w.-]+", token):
            words.append(repr(context.get(token, "")))
        else:
            words.append(operators[token])
    return eval(" ".join(words))


def expand(text, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda it: str(evaluate(it[1], context)), str(text))


def is_due(step_or_job, context):
    condition = step_or_job.get("if", "'always'")
    return evaluate(condition.removeprefix("${{").removesuffix("}}"), context)


def with_variables(holder, context):
    variables = holder.get("env", {}).items()
    return context | {f"env.{name}": expand(value, context) for name, value in variables}


class Container:
    def __init__(self, named, arguments):
        named = {"image": named} if isinstance(named, str) else named
        options = named.get("options", "").split()
        # GitHub gives a job's container the machine's engine too.
        options += [f"--volume={path}:{path}" for path in [ENGINE, *arguments.mount]]
        options += [f"--volume={ROOT}", "--volume=/tmp", f"--workdir={ROOT}"]
        options += ["--env=CI=true", f"--env=HOME={Path.home()}", "--env=GITHUB_PATH=/github-path"]
        if arguments.authorities:
            names = ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "PIP_CERT")
            options += [f"--env={name}={BUNDLE}" for name in names]
        image = dict(arguments.stand_in).get(named["image"], named["image"])
        create = ["docker", "create", *options, image, "sleep", "6h"]
        self.id = run(*create, stdout=subprocess.PIPE, text=True).stdout.strip()

    def start(self, authorities):
        run("docker", "start", self.id, stdout=subprocess.DEVNULL)
        self.shell('chmod 1777 /tmp; mkdir -p "$HOME"; touch /github-path')
        if authorities:
            self.put(authorities, "/usr/local/share/ca-certificates/mirror.crt")

    def close(self):
        run("docker", "rm", "--force", "--volumes", self.id, stdout=subprocess.DEVNULL)

    def shell(self, script, variables=(), **options):
        path = f'PATH=$(tac /github-path 2>/dev/null | tr "\\n" : || true){PATH}\n'
        options.setdefault("stdin", subprocess.DEVNULL)
        command = ["docker", "exec", "--interactive", *(f"--env={it}" for it in variables), self.id]
        return run(*command, "bash", "-eo", "pipefail", "-c", path + script, **options)

    def put(self, file, to):
        with open(file, "rb") as source:
            self.shell(f"install -D /dev/stdin {to}", stdin=source)

    def check_out(self):
        """The history, and the files as they stand. Without git, GitHub would give no history."""
        self.shell("git --version")
        with tempfile.TemporaryDirectory() as scratch:
            run("git", "clone", "--quiet", "--no-checkout", "--no-hardlinks", ROOT, f"{scratch}/a")
            listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
            files = run(*listing, cwd=ROOT, stdout=subprocess.PIPE).stdout
            pack = ["tar", "-cf", f"{scratch}/tar", "--ignore-failed-read", "--null", "-T-"]
            run(*pack, "-C", f"{scratch}/a", ".git", cwd=ROOT, input=files)
            with open(f"{scratch}/tar", "rb") as archive:
                self.shell("tar -x --no-same-owner", stdin=archive)
        self.shell(
            "git add -A && git -c user.name=test -c user.email= commit -qm Test --allow-empty"
        )

    def use(self, action, inputs, context):
        name = action.partition("@")[0]
        if name.startswith("./"):
            composite = yaml.safe_load((ROOT / name / "action.yml").read_text())
            given = {f"inputs.{key}": expand(value, context) for key, value in inputs.items()}
            self.take(composite["runs"]["steps"], context | given)
        elif name == "actions/checkout":
            self.check_out()
        elif name == "mamba-org/setup-micromamba":
            self.put(shutil.which("micromamba"), "/usr/local/bin/micromamba")
        elif name == "actions/upload-artifact":
            ARTIFACTS.mkdir(parents=True, exist_ok=True)
            draft = ARTIFACTS / "draft"
            with draft.open("wb") as archive:
                self.shell(f"cd {inputs['path']} && tar -c *", stdout=archive)
            draft.rename(ARTIFACTS / f"{inputs['name']}.tar")
        elif name == "actions/download-artifact":
            with (ARTIFACTS / f"{inputs['name']}.tar").open("rb") as archive:
                self.shell(f"mkdir -p {inputs['path']} && tar -xC {inputs['path']}", stdin=archive)
        elif name != "actions/cache":
            sys.exit(f"the action {name} cannot be imitated: give its step a condition")

    def take(self, steps, job_context):
        for step in steps:
            context = with_variables(step, job_context)
            title = step.get("uses") or step["run"].splitlines()[0]
            if not is_due(step, context):
                print(f"-- left out: {title}", flush=True)
                continue
            print(f"-- {title}", flush=True)
            if "uses" in step:
                self.use(step["uses"], step.get("with", {}), context)
            else:
                variables = [f"{k[4:]}={v}" for k, v in context.items() if k.startswith("env.")]
                self.shell(expand(step["run"], context), variables)


def rehearse(workflow, job, arguments):
    """Returns what became of the job."""
    if "uses" in job:
        return "calls a workflow"
    if not any("run" in step for step in job["steps"]):
        return "has no commands"
    if "container" not in job:
        sys.exit("a job with commands must name a container, so that it can be rehearsed")
    matrix = job.get("strategy", {}).get("matrix", {})
    context = {f"matrix.{key}": values[0] for key, values in matrix.items()}
    context |= {"github.event_name": "workflow_dispatch"} | dict(arguments.set)
    context = with_variables(job, with_variables(workflow, context))
    if not is_due(job, context):
        return "left out"
    try:
        with contextlib.closing(Container(job["container"], arguments)) as container:
            container.start(arguments.authorities)
            container.take(job["steps"], context)
    except subprocess.CalledProcessError:
        return "FAILED"
    except FileNotFoundError as missing:
        print(f"-- the job lacks {missing.filename}", flush=True)
        return "FAILED"
    return "ok"


def main():
    def pair(text):
        return text.split("=", 1)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="WORKFLOW[:JOB]")
    many = {"action": "append", "default": []}
    parser.add_argument("--set", type=pair, help="a value, as in matrix.row=cpu", **many)
    parser.add_argument("--stand-in", type=pair, metavar="IMAGE=OTHER", **many)
    parser.add_argument("--mount", metavar="FOLDER", help="a cache to share with jobs", **many)
    parser.add_argument("--authorities", type=Path, metavar="PEM", help="more for jobs to trust")
    arguments = parser.parse_args()

    outcomes = {}
    for wanted in arguments.jobs:
        file, _, only = wanted.partition(":")
        workflow = yaml.safe_load((ROOT / f".github/workflows/{file}.yml").read_text())
        for name in [only] if only else workflow["jobs"]:
            print(f"== {file}:{name}", flush=True)
            start = time.monotonic()
            outcome = rehearse(workflow, workflow["jobs"][name], arguments)
            outcomes[f"{file}:{name}"] = outcome, time.monotonic() - start
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:20} {outcome:18} {seconds:5.0f} s")
    sys.exit(any(outcome == "FAILED" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    main()
