"""What happens to one board. `survey` changes nothing and gives the question to ask; `run` does the work."""

import abc
import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from espflock.devices.deployment import TEXT
from espflock.devices.flashing import images
from espflock.devices.flashing.backups import Backups, Copy
from espflock.devices.flashing.bootloader import Bootloader
from espflock.devices.flashing.images import Image
from espflock.devices.flashing.install import Installation, restore, save_files
from espflock.devices.flashing.ownership import DEPLOYED, Contents
from espflock.devices.flashing.repl import BoardError
from espflock.devices.flashing.target import BoardWork, Target
from espflock.devices.network import Network, board_files, join
from espflock.devices.ports import Port
from espflock.devices.profiles import Profile, has_radio
from espflock.errors import RunError, UserError
from espflock.progress import Observer
from espflock.units import size_text

_NAMED_FILES = 4


@dataclass(frozen=True)
class Wishes:
    network: Network
    images: list[Image]
    profile: Profile | None
    erase: bool
    backup: bool
    objection_to_wires: str | None
    transport: str


def _some(paths: Collection[str]) -> str:
    names, more = sorted(paths)[:_NAMED_FILES], len(paths) - _NAMED_FILES
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")


@contextlib.contextmanager
def _copying(what: str) -> Iterator[None]:
    try:
        yield
    except (RunError, OSError) as error:
        raise RunError(
            f"{what} could not be copied, so nothing was erased. {error} "
            "To erase without a copy, give --no-backup."
        ) from None


class Job(BoardWork, abc.ABC):
    """What setting up and restoring share: looking at the board, and saving what would be lost."""

    backups: Backups  # once the board has told its MAC

    def __init__(self, port: Port, wishes: Wishes, observer: Observer) -> None:
        super().__init__(port.name, observer)
        self.target, self.wishes = Target(port, wishes.transport, self.report), wishes
        self.erased = False
        self.copies: list[Path] = []
        self._contents: Contents | None = None  # where MicroPython answers
        self._blank = False
        self._revision: int | None = None  # the chip's major one, where its bootloader was asked

    @abc.abstractmethod
    def survey(self) -> str | None: ...

    @abc.abstractmethod
    def run(self) -> None: ...

    def end(self, status: str) -> None:
        self.target.release()
        super().end(status)

    def _look(self) -> None:
        if self.target.greet():
            with contextlib.suppress(BoardError):  # a damaged filesystem is copied as flash
                self._contents = Contents(self.target)
        if not self._contents:
            bootloader = self.target.bootloader()
            self._blank, self._revision = bootloader.is_blank(), bootloader.chip.revision
        assert self.target.mac
        self.backups = Backups(self.target.mac)
        self.copies = self.backups.saved

    @property
    def _deployed(self) -> str:
        """A sentence to begin a question with, if the board has a model."""
        if not self._contents or DEPLOYED not in self._contents.state:
            return ""
        is_shared = self._contents.json(DEPLOYED).get("kind") == TEXT
        return f"It runs a deployed model, which would go{', and stop on its other boards too' * is_shared}. "

    def _erase_question(self, reason: str) -> str | None:
        if self._blank:
            return None
        reason = self._deployed + reason
        if not self.wishes.backup:
            return f"{reason}. Erase it, with NO copy of what it holds?"
        if not self._contents:
            return f"{reason}. Save a copy of its flash, then erase it?"
        if not (owners := self._contents.owners):
            return f"{reason}. It holds no files of yours. Erase it?"
        size = size_text(sum(self._contents.files[path] for path in owners))
        return f"{reason}. Save your files ({_some(owners)}; {size}), then erase it?"

    def _save_files_for_erase(self, to_restore: bool) -> None:
        if (files := self._contents) and self.wishes.backup:
            with _copying("Your files"):
                save_files(files, self.backups, files.writers_part(), to_restore=False)
                save_files(files, self.backups, files.owners, files.owners_folders, to_restore=to_restore)

    def _save_flash_for_erase(self, bootloader: Bootloader, to_restore: bool) -> None:
        if not self._contents and not self._blank and self.wishes.backup:
            with _copying("The flash"):
                self.backups.save(Copy(flash=bootloader.read()), to_restore and not self.backups.was_erasing)

    def _overwrite(self, offset: int, data: bytes, what: str) -> None:
        before = self.began, self.erased, self.backups.was_erasing
        self.backups.mark_erasing(True)
        self.began = self.erased = True
        try:
            self.target.overwrite(offset, data, what)
        except UserError:  # the image was refused before the erase
            self.began, self.erased, was_erasing = before
            self.backups.mark_erasing(was_erasing)
            raise


class SetUp(Job):
    _erases = False

    def survey(self) -> str | None:
        self._look()
        chip, wanted = self.target.chip or "", self.wishes.profile
        images.profiles_of(chip)
        if wanted and wanted.chip != chip:
            raise UserError(
                f"This is an {chip}, and {wanted.name} is for the {wanted.chip}. Check --profile."
            )
        if self.wishes.objection_to_wires and not has_radio(chip):
            raise UserError(f"An {chip} has no radio, and {self.wishes.objection_to_wires}")
        if reason := self._reason_to_erase():
            self._erases = True
            self._given_image()
            return self._erase_question(reason)
        assert self._contents
        displaced = self._contents.in_the_way(self._board_files(turn=0))
        if not displaced:
            return f"{self._deployed}What it has learned stays on it. Go on?" if self._deployed else None
        question = f"The firmware takes the place of your {_some(displaced)}. Save a copy, then replace?"
        return self._deployed + question

    def _reason_to_erase(self) -> str | None:
        interpreter, wanted = self.target.interpreter, self.wishes.profile
        if interpreter is None:
            return "No MicroPython answers"
        if not self._contents:
            return "Its files cannot be read"
        if interpreter.flaw:
            return interpreter.flaw
        if wanted and wanted.psram and not interpreter.has_psram:
            return "Its MicroPython finds no PSRAM"
        return "You gave --erase" if self.wishes.erase else None

    @property
    def _image_advice(self) -> str | None:
        return images.how_to_get(self.target.chip or "", self._revision)

    def _given_image(self) -> Image | None:
        given = self.wishes.images
        image = next((image for image in given if image.chip == self.target.chip), None)
        if not image and (advice := self._image_advice):
            raise UserError(f"{self._reason_to_erase()}. Nothing was erased. {advice}")
        if given and not image:
            raise UserError(
                f"This is an {self.target.chip}, and {given[0].name} is for the {given[0].chip}. "
                "Nothing was erased. Give its own image too, or leave out --image."
            )
        return image

    def _board_files(self, turn: int) -> dict[str, bytes]:
        interpreter = self.target.interpreter
        assert interpreter and interpreter.architecture
        return board_files(interpreter.profile, self.wishes.network, interpreter.architecture, turn)

    def run(self) -> None:
        if self._erases:
            self._replace_micropython()
        contents = self._contents
        assert contents and self.target.mac
        self.backups.mark_erasing(False)

        def save(paths: set[str], folders: set[str]) -> None:
            save_files(contents, self.backups, paths, folders, to_restore=True)
            self.began = True

        files = self._board_files(join(self.wishes.network, self.target.mac))
        installation = Installation(contents, files)
        save_files(contents, self.backups, contents.writers_part(), to_restore=False)
        installation.stage()
        installation.prepare(save)
        installation.switch()
        installation.tidy()

    def _replace_micropython(self) -> None:
        self._save_files_for_erase(to_restore=True)
        bootloader = self.target.bootloader()
        if image := self._given_image():
            choices = [image]
        else:
            self.report("Downloading MicroPython")
            stock = images.stock_choices(bootloader.chip, self.wishes.profile)
            choices = [images.stock_image(each) for each in stock]
        self._save_flash_for_erase(bootloader, to_restore=True)
        for index, image in enumerate(choices):
            if index:
                self.target.bootloader()
            self._overwrite(image.offset, image.data, "MicroPython for no PSRAM" if index else "MicroPython")
            interpreter = self.target.await_micropython()
            if interpreter.has_psram:
                break
        if interpreter.flaw:
            cure = self._image_advice or "Leave out --image."
            raise RunError(f"The image is on the board, but {interpreter.flaw}. {cure}")
        self._contents = Contents(self.target)


class Restore(Job):
    _copy = Copy()

    def survey(self) -> str | None:
        self._look()
        self._copy = copy = self.backups.latest()
        if copy.flash:
            return self._erase_question("The copy is of its whole flash")
        if not self._contents and copy != Copy():
            raise UserError("Its files need MicroPython, which does not answer. Run `espflock flash` first.")
        if not self._contents or (copy == Copy() and not (self._contents.installed or self._contents.state)):
            raise UserError(
                f"There is nothing to put back: no copy waits in {self.backups.folder}. "
                "Use the PC and the account that flashed this board."
            )
        if newer := self._contents.replaced_by(copy.files, copy.folders):
            changed = f"Your {_some(newer)} changed since the copy."
            return f"{self._deployed}{changed} Save that too, then put the old one back?"
        return f"{self._deployed}What it has learned stays on it. Go on?" if self._deployed else None

    def run(self) -> None:
        if self._copy.flash:
            self._save_files_for_erase(to_restore=False)
            self._save_flash_for_erase(self.target.bootloader(), to_restore=False)
            self._overwrite(0, self._copy.flash, "the copy back")
        else:
            contents = self._contents
            assert contents
            replaced = contents.replaced_by(self._copy.files, self._copy.folders)
            save_files(contents, self.backups, replaced | contents.writers_part(), to_restore=False)
            self.began = True
            restore(contents, self._copy)
        self.backups.mark_restored()
