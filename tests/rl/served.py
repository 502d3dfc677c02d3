"""A policy server's parts with no learner behind them, for the tests of serving."""

import json
from contextlib import contextmanager

from roving._web.listener import Address, HttpListener
from roving.rl._collect.rollout import Parameters
from roving.rl._serving.app import App
from roving.rl._serving.configure import configure_serving
from roving.rl._serving.policies import Clients
from roving.rl._serving.requests import RequestError, read_call
from roving.rl._serving.schemas import Schemas
from roving.rl._serving.service import ServerSettings, Service
from roving.settings import parse_struct

TOKEN = "open-sesame"
LINE = {"type": "Box", "shape": [1]}
SWITCH = {"type": "Discrete", "n": 2}


class WouldWait(Exception):
    pass


class Desk:
    """Takes calls as their JSON would have them. Rollouts are 4 steps by 2 columns."""

    def __init__(
        self, folder, algorithm="ppo", observations=LINE, actions=SWITCH, mask=False, **settings
    ):
        file = folder / "spaces.json"
        spaces = {"observations": observations, "actions": actions, "action_mask": mask}
        file.write_text(json.dumps(spaces))
        shape = {"rollout_steps": 4, "envs" if algorithm == "dqn" else "envs_per_worker": 2}
        settings = ({"batch_steps": 8, "envs": 2} if algorithm == "ppo" else shape) | settings
        self.config = configure_serving(algorithm, "", str(file), settings, {"out": folder / "run"})
        self.clients = Clients(self.config, lambda: None, self._never_wait)
        self.publish(0)
        self.now, env = 0.0, self.config.environment
        schemas = Schemas(env.observations, env.actions, env.pixels)
        self.service = Service(
            self.clients, schemas, parse_struct(ServerSettings, settings), lambda: self.now
        )

    def publish(self, version):
        vector, moments = self.config.build().starting_point()
        self.parameters = Parameters(vector, *moments.normaliser(0.01), version)
        self.clients.publish(self.parameters)

    def __call__(self, verb, episode_id="a", **fields):
        (answer,) = self.service.answer([call(verb, episode_id, **fields)])
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def play(self, name, first, steps, **ending):
        """Observations count up from `first`, and a step's reward is its observation."""
        self("start_episode", name)
        for seen in range(first, first + steps):
            self("get_action", name, observation=[seen])
            self("log_returns", name, reward=seen)
        return self("end_episode", name, observation=[first + steps], **ending)

    def _never_wait(self):
        if not self.clients.queue_depth:
            raise WouldWait


def call(verb, episode_id, **fields):
    return read_call(f"/{verb}", json.dumps({"episode_id": episode_id, **fields}).encode())


@contextmanager
def listening(app, port=0, **tls):
    with HttpListener(Address("127.0.0.1", port, **tls)) as listener:
        listener.serve(App(app, TOKEN, "A test") if isinstance(app, Service) else app)
        yield listener.url


def self_signed(folder):
    """The paths of a certificate for 127.0.0.1 and of its key."""
    from datetime import datetime
    from ipaddress import ip_address

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    dates = datetime(2020, 1, 1), datetime(2999, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    paths = folder / "cert.pem", folder / "key.pem"
    paths[0].write_bytes(certificate.public_bytes(Encoding.PEM))
    paths[1].write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return tuple(map(str, paths))
