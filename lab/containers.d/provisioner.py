"""The lab's provisioner: a folder for each claim of the class `lab`, deleted with the claim.

usage: provisioner.py SERVER PKI FOLDER
"""

import json
import os
import shutil
import ssl
import sys
import threading
import time
import urllib.request

SERVER, PKI, FOLDER = sys.argv[1:]
CLASS, PROVISIONER = "lab", "lab.test/folders"

tls = ssl.create_default_context(cafile=f"{PKI}/ca.crt")
tls.load_cert_chain(f"{PKI}/admin.crt", f"{PKI}/admin.key")


def call(method, path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{SERVER}/api/v1/{path}", data, headers, method=method)
    return urllib.request.urlopen(request, context=tls)


def provision(claim):
    facts, wanted = claim["metadata"], claim["spec"]
    if wanted.get("storageClassName") != CLASS or wanted.get("volumeName"):
        return
    name = f"pvc-{facts['uid']}"
    os.makedirs(folder := os.path.join(FOLDER, name), exist_ok=True)
    os.chmod(folder, 0o777)
    spec = {
        "storageClassName": CLASS,
        "accessModes": wanted["accessModes"],
        "capacity": wanted["resources"]["requests"],
        "claimRef": {key: facts[key] for key in ("namespace", "name", "uid")},
        "hostPath": {"path": folder},
        "persistentVolumeReclaimPolicy": "Delete",
    }
    metadata = {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}}
    call("POST", "persistentvolumes", {"metadata": metadata, "spec": spec}).close()


def reclaim(volume):
    is_released = volume["status"]["phase"] == "Released"
    if volume["spec"].get("storageClassName") == CLASS and is_released:
        shutil.rmtree(volume["spec"]["hostPath"]["path"], ignore_errors=True)
        call("DELETE", f"persistentvolumes/{volume['metadata']['name']}").close()


def watch(kind, act):
    """A new watch begins with all that exists, so after any error it is enough to start again."""
    while True:
        try:
            with call("GET", f"{kind}?watch=true") as events:
                for event in map(json.loads, events):
                    if event["type"] in ("ADDED", "MODIFIED"):
                        act_once(act, event["object"])
        except (OSError, ValueError) as error:
            print(kind, error, flush=True)
            time.sleep(1)


def act_once(act, item):
    try:
        act(item)
    except urllib.error.HTTPError as error:
        if error.code not in (404, 409):  # An earlier event has had the same effect.
            raise


threading.Thread(target=watch, args=("persistentvolumes", reclaim)).start()
watch("persistentvolumeclaims", provision)
