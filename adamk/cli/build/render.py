"""`adamk render`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NoReturn

from adamk.artifact.engines import FAMILIES, require_taken
from adamk.cli.host import serve
from adamk.cli.host.engines import ENGINES, require_suitable_flags
from adamk.cli.options import Once, add_access_options, path, registry_access, whole_number
from adamk.cli.terminal.output import print_json, print_note, write_generated
from adamk.errors import InputError
from adamk.spec import DRAFT_FOLDER

if TYPE_CHECKING:
    from adamk.gitops.rollout import Release, Rollout

_COUNT, _POSITIVE = whole_number(0, 999_999), whole_number(1, 999_999)
_WORD = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DOTTED = rf"(?![^/]{{254}}){_WORD}(\.{_WORD})*"
_RULE = "lower-case letters, digits and inner hyphens, 63 at most"
_SET_BY_RENDER = {
    "host": "Pods listen on every address.",
    "port": "Patch the Service for another port.",
    "api_key": "It would be committed; give --api-key-secret.",
    "drain_seconds": "Give it to render itself, which adds the pod's grace period.",
    "key": "Give it to render itself.",
    "weights": "Give --weights-claim.",
    "engine": "Give it to render itself.",
}
_QUEUE_TARGET = 2


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ArgumentTypeError(f"{text!r} is not {expected}")
        return text

    return check


_OBJECT = _matching(_DOTTED, f"a Kubernetes name: {_RULE}")
_NAMESPACE = _matching(_WORD, f"a namespace: {_RULE}")
_LABEL_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_LABEL = _matching(rf"({_DOTTED}/)?{_LABEL_WORD}=({_LABEL_WORD})?", "a node's label, such as karpenter.sh/nodepool=gpu")
_URL = _matching(r"https?://[\w.-]+(:\d+)?(/[\w./~-]*)?", "an address, such as http://prometheus.monitoring:9090")
_QUANTITY = _matching(r"[0-9]+(\.[0-9]+)?(m|k|[MGT]|[KMGT]i)?", "a Kubernetes quantity, such as 2, 500m or 8Gi")
_IMAGE = _matching(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?",
    "an image, such as registry.example.com/adamk:0.2.0",
)
_CLAIM = _matching(rf"{_DOTTED}(/(?!\.\.(/|$))[^/\x00-\x1f$]+)*/?", "a claim's name, with any folder in it after a /")
_HOST_PATH = _matching(r"(/(?!\.\.(/|$))[^/\x00-\x1f]+)+/?", "an absolute path, such as /var/lib/adamk")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="SOURCE", help="a reference, an artifact, a lock, or a locked deployment file")
    add("-f", "--file", type=path, action=Once, help="a deployment file, as SOURCE; overrides may follow either")
    add("--repository", metavar="HOST/PATH", help="where the artifact is pushed, unless SOURCE is a reference")
    add("--image", type=_IMAGE, required=True, help="an image built from adamk's Dockerfile")
    add("--engine", choices=tuple(ENGINES), help="pods run that engine's server, which the image must have too")
    add("--out", type=path, action=Once, metavar="FILE", help="write FILE rather than standard output")
    add(
        "--name",
        type=_matching(f"(?=[a-z]){_WORD}", f"a Service's name: {_RULE}, starting with a letter"),
        help="of the Kubernetes objects (default: from the deployment's name)",
    )
    add("--namespace", type=_NAMESPACE, help="default: left to Argo CD, Flux or kubectl")
    add("--replicas", type=_COUNT, metavar="N", help="pods, each with gpu.count GPUs (default: the plan's, or 1)")
    add("--max-replicas", type=_POSITIVE, metavar="N", help="add an autoscaler, which goes from --replicas to N")
    add("--queue-target", type=_POSITIVE, metavar="N", help=f"waiting requests for each pod (default: {_QUEUE_TARGET})")
    add("--keda", type=_URL, metavar="URL", help="make the autoscaler KEDA's, reading the Prometheus at URL")
    add(
        "--allow-namespace",
        type=_NAMESPACE,
        action="append",
        default=[],
        metavar="NAME",
        help="another namespace that may reach the pods, such as a gateway's or Prometheus's; repeats",
    )
    add("--no-surge", action="store_true", help="stop an old pod before starting a new one, if no GPU is spare")
    add("--drain-seconds", type=_COUNT, default=60, metavar="N", help="for open requests to end (default: 60)")
    add("--startup-seconds", type=_POSITIVE, default=1800, metavar="N", help="for weights to load (default: 1800)")
    add("--cpu", type=_QUANTITY, help="each pod's request (default: 2 for each GPU)")
    add("--memory", type=_QUANTITY, help="each pod's request for host memory (default: 8Gi for each GPU)")
    add("--disk", type=_QUANTITY, help="each pod's request for its node's disk (default: what it downloads, and 2Gi)")
    add(
        "--node-selector",
        type=_LABEL,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="choose nodes by this label, and not by the card's; repeats",
    )
    add("--gpu-product", action="append", default=[], metavar="NAME", help="a node's nvidia.com/gpu.product; repeats")
    add("--runtime-class", type=_OBJECT, metavar="NAME", help="such as nvidia, where that is not the default runtime")
    add("--pod-monitor", action="store_true", help="a PodMonitor in place of the prometheus.io annotations")
    add("--key", type=path, action=Once, metavar="FILE", help="a cosign public key; pods refuse what it did not sign")
    add("--pull-secret", type=_OBJECT, metavar="NAME", help="a docker-registry Secret, for the artifact and the image")
    add("--api-key-secret", type=_OBJECT, metavar="NAME", help="a Secret whose `api-key` clients must send")
    add("--hub-token-secret", type=_OBJECT, metavar="NAME", help="a Secret whose `token` opens the model hub")
    add("--weights-claim", type=_CLAIM, metavar="NAME[/DIR]", help="a PersistentVolumeClaim with the checkpoint")
    store = parser.add_mutually_exclusive_group().add_argument
    store("--store-claim", type=_OBJECT, metavar="NAME", help="a PersistentVolumeClaim that keeps what pods pull")
    store("--store-host-path", type=_HOST_PATH, metavar="DIR", help="a folder on every node for the same")
    add(
        "--serve-arg",
        action="append",
        default=[],
        metavar="WORD",
        help="for `adamk serve`, as in --serve-arg=--max-queue=64; repeats",
    )
    add_access_options(parser)


def execute(args: Namespace) -> None:
    from adamk.gitops.manifests import MARK, manifests, manifests_text
    from adamk.gitops.rollout import Rollout, find_release, read_pem

    _require_whole_autoscaler(args)
    derived: dict[str, Any] = {
        "queue_target": args.queue_target or _QUEUE_TARGET,
        "keda": args.keda and args.keda.rstrip("/"),
        "allowed_namespaces": tuple(dict.fromkeys(args.allow_namespace)),
        "node_labels": tuple(tuple(label.split("=")) for label in args.node_selector),
        "surge": not args.no_surge,
        "gpu_products": tuple(args.gpu_product),
        "serve_arguments": _serve_arguments(args),
        "public_key": args.key and read_pem(args.key, "PUBLIC KEY", "--key"),
        "certificates": args.ca_file and read_pem(args.ca_file, "CERTIFICATE", "--ca-file"),
    }
    words = [str(args.file), *args.overrides] if args.file else args.overrides
    if not words:
        raise InputError("Give what to roll out: a reference, an artifact, or a deployment file with its lock.")
    release = find_release(words[0], words[1:], bool(args.file), args.repository, registry_access(args))
    if args.engine:
        plan = release.plan()
        require_taken(plan.plugins_decline or (), plan.plugin_engines or tuple(FAMILIES), args.engine)
    derived["replicas"] = _replicas(args, release)
    rollout = Rollout(**{field.name: (vars(args) | derived)[field.name] for field in fields(Rollout)})
    items = manifests(release, rollout)
    _print_notes(release, rollout)
    if args.out:
        write_generated(args.out, manifests_text(items), MARK)
    if args.json:
        written = str(args.out.absolute()) if args.out else None
        reference = release.reference
        print_json({"digest": reference.digest, "reference": str(reference), "path": written, "items": items})
    elif not args.out:
        print(manifests_text(items), end="")


def _require_whole_autoscaler(args: Namespace) -> None:
    if args.max_replicas is None and (args.keda or args.queue_target):
        raise InputError(f"{'--keda' if args.keda else '--queue-target'} is for an autoscaler. Add --max-replicas N.")
    if args.keda and not args.namespace:
        raise InputError("--keda needs --namespace, or its queries would count every namespace's pods of this name.")
    if args.max_replicas and args.replicas == 0:
        raise InputError("An autoscaler needs --replicas 1 or more, since the queue that it reads is in the pods.")


def _replicas(args: Namespace, release: "Release") -> int:
    planned = release.planned_replicas()
    if args.replicas is None and planned is None and release.deployment.slo.requests_per_s:
        raise InputError("The plan gives no replicas, since no number of them would hold the SLO. Give --replicas N.")
    replicas: int = (planned or 1) if args.replicas is None else args.replicas
    most = args.max_replicas or replicas
    if most < replicas:
        given = "--replicas is" if args.replicas else "the plan's replicas are"
        raise InputError(f"--max-replicas is {most}, and {given} {replicas}. Raise it, or give a lower --replicas.")
    if planned and most < planned:
        print_note(f"The plan needs {planned} replicas to hold the SLO, and these manifests allow {most}.")
    return replicas


def _print_notes(release: "Release", rollout: "Rollout") -> None:
    if rollout.isolated and not rollout.allowed_namespaces:
        cause = "The engine has routes that take no API key" if rollout.api_key_secret else "The server has no API key"
        print_note(
            f"{cause}, so only its own namespace can reach it. Name a gateway's or Prometheus's with --allow-namespace."
        )
    model = release.deployment.model
    if not (release.deployment.bundle_weights or rollout.weights_claim or model.revision):
        print_note(
            f"Pods will take the newest weights of {model.source}. Set model.revision or bundle_weights to fix them."
        )
    speculation = release.deployment.speculation
    if speculation.has_checkpoint and speculation.draft != DRAFT_FOLDER and not release.deployment.bundle_weights:
        print_note(f"Pods need the hub for the draft model, {speculation.draft}. Set bundle_weights to do without.")


def _serve_arguments(args: Namespace) -> tuple[str, ...]:
    """A mistake must show here, and not as a pod that crashes."""

    class Parser(ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"--serve-arg: {message}. See `adamk serve --help`.")

    parser = Parser(add_help=False, allow_abbrev=False)
    serve.add_arguments(parser)
    given = parser.parse_args(["ARTIFACT", *args.serve_arg], Namespace(**dict.fromkeys(_SET_BY_RENDER)))
    for name, advice in _SET_BY_RENDER.items():
        if getattr(given, name) is not None:
            raise InputError(f"--serve-arg cannot set --{name.replace('_', '-')}. {advice}")
    given.engine = args.engine
    require_suitable_flags(given, has_key=bool(args.api_key_secret))
    return tuple(args.serve_arg)
