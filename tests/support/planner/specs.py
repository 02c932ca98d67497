"""Short builders for the parts of a pod's spec that tie it to other pods and to volumes."""

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def term(key, labels, **fields):
    return {"topologyKey": key, "labelSelector": {"matchLabels": labels}, **fields}


def near(*terms):
    return {"affinity": {"podAffinity": {REQUIRED: list(terms)}}}


def apart(*terms):
    return {"affinity": {"podAntiAffinity": {REQUIRED: list(terms)}}}


def spread(*terms):
    return {"topologySpreadConstraints": [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **t} for t in terms]}


def mounts(*claims):
    return {"volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]}


def bound(name, *nodes, labels=None, namespace="default"):
    """A volume named pv-NAME and its claim. With nodes, only those can use it."""
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": size, "csi": {"driver": "example.com", "volumeHandle": name}, **modes}
    volume["claimRef"] = {"namespace": namespace, "name": name}
    if nodes:
        terms = [{"matchExpressions": [{"key": HOST, "operator": "In", "values": list(nodes)}]}]
        volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    claim = {"volumeName": f"pv-{name}", "resources": {"requests": size}, **modes}
    on_volume, on_claim = {"name": f"pv-{name}", "labels": labels or {}}, {"name": name, "namespace": namespace}
    return [
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": on_volume, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": on_claim, "spec": claim},
    ]
