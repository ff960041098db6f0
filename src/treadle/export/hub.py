"""`treadle export --push`: an export, uploaded to the Hugging Face Hub."""

import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from treadle.errors import InputError, TreadleError, first_line

log = logging.getLogger(__name__)

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
WEIGHT_FILES = ("model*.safetensors*", "adapter_*")


@dataclass(frozen=True)
class Destination:
    repo: str
    is_private: bool
    files: frozenset[str]  # that the repository already holds

    @classmethod
    def find(cls, repo: str, public: bool) -> "Destination":
        """Check the id and the login, and create nothing, because the export may yet be refused."""
        try:
            validate_repo_id(repo)
        except HFValidationError:
            raise InputError(f"--push takes a repository's id, such as my-name/my-model, not {repo!r}.") from None
        if not get_token():
            raise InputError(f"--push needs a login to the Hugging Face Hub. {LOG_IN}")
        api = HfApi()
        try:
            user = api.whoami()
            repo = repo if "/" in repo else f"{user['name']}/{repo}"
            existing = api.model_info(repo)
        except RepositoryNotFoundError:
            existing = None
        except Exception as error:  # a bad token, offline mode, or any failure of the HTTP library's
            raise InputError(f"--push can't log in to {api.endpoint}: {first_line(error)} {LOG_IN}") from None
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"--push can't write with a read-only token. {LOG_IN}")
        if existing is None:
            return cls(repo, not public, frozenset())
        if public and existing.private:
            raise InputError(f"{repo} exists and is private. Leave out --public, or make it public in its settings.")
        if not public and not existing.private:
            log.warning("%s exists and is public, so the upload will be public too.", repo)
        return cls(repo, bool(existing.private), frozenset(file.rfilename for file in existing.siblings or ()))

    def upload(self, out: Path) -> None:
        """Add the export in one commit, so that a failure leaves no half of a model."""
        files = {path.name: path for path in (sorted(out.iterdir()) if out.is_dir() else [out])}
        api = HfApi()
        try:
            url = api.create_repo(self.repo, private=self.is_private, exist_ok=True)
            additions = [CommitOperationAdd(name, path) for name, path in files.items()]
            api.create_commit(self.repo, additions, commit_message=f"Upload {out.name} with treadle")
        except Exception as error:  # permissions, a quota, the network
            raise TreadleError(
                f"The upload to {self.repo} failed: {first_line(error)}\nThe export is complete, and kept at {out}. "
                "To try again, repeat the command with --overwrite."
            ) from None
        log.info("Pushed to %s (%s)", url, "private" if self.is_private else "public")
        older = [name for name in self.files - files.keys() if any(fnmatchcase(name, kind) for kind in WEIGHT_FILES)]
        if older and out.is_dir():
            log.warning(
                "%s also holds %s, which transformers may load in place of this export. Delete them there.",
                self.repo,
                ", ".join(sorted(older)),
            )
