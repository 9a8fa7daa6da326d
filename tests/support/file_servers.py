"""FTP, SFTP and WebDAV servers on loopback, each serving one folder."""

import asyncio
import socket
import sys
from contextlib import contextmanager, suppress

from tests.support.programs import supervised, until
from tests.support.servers import free_port

USER, PASSWORD = "tester", "test-password"


@contextmanager
def file_server(kind, folder, port=None):
    """Run a server in a process of its own, and yield its port."""
    port, log = port or free_port(), folder.with_suffix(".log")
    folder.mkdir(exist_ok=True)

    def answers():
        assert process.poll() is None, log.read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with supervised(
        [sys.executable, "-m", __name__, kind, folder, port], log
    ) as process:
        until(answers, log.read_text)
        yield port


def _ftp(folder, port):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user(USER, PASSWORD, folder, perm="elradfmw")
    FTPHandler.auth_failed_timeout = 0.001
    FTPServer(("127.0.0.1", port), FTPHandler).serve_forever()


def _sftp(folder, port):
    import asyncssh

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, *login):
            return login == (USER, PASSWORD)

    async def serve():
        server = await asyncssh.listen(
            "127.0.0.1",
            port,
            server_factory=Login,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=folder),
        )
        await server.wait_closed()

    asyncio.run(serve())


def _webdav(folder, port):
    from cheroot.wsgi import Server
    from wsgidav.wsgidav_app import WsgiDAVApp

    config = {
        "provider_mapping": {"/": folder},
        "simple_dc": {"user_mapping": {"*": {USER: {"password": PASSWORD}}}},
        "http_authenticator": {"accept_digest": False, "default_to_digest": False},
    }
    Server(("127.0.0.1", port), WsgiDAVApp(config)).start()


if __name__ == "__main__":
    _, kind, folder, port = sys.argv
    {"ftp": _ftp, "sftp": _sftp, "webdav": _webdav}[kind](folder, int(port))
