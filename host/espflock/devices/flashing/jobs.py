"""What happens to one board. `survey` changes nothing and gives the question to ask; `run` does the work."""

import abc
import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from espflock.devices.deployment import TEXT
from espflock.devices.firmware import firmware_files
from espflock.devices.flashing import images, install, network
from espflock.devices.flashing.backups import Backups, Copy
from espflock.devices.flashing.bootloader import Bootloader
from espflock.devices.flashing.filesystem import Filesystem
from espflock.devices.flashing.images import Image
from espflock.devices.flashing.ownership import DEPLOYED, Contents
from espflock.devices.flashing.repl import BoardError
from espflock.devices.flashing.target import Target
from espflock.devices.profiles import Profile, has_radio
from espflock.devices.settings import Network, board_files
from espflock.errors import RunError, UserError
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


class Job(abc.ABC):
    """What setting up and restoring share: looking at the board, and saving what would be lost."""

    def __init__(self, target: Target, wishes: Wishes) -> None:
        self.target, self.wishes = target, wishes
        self.began = False  # to change the board
        self.erased = False
        self.backups: Backups | None = None
        self._files: tuple[Filesystem, Contents] | None = None  # where MicroPython answers
        self._blank = False
        self._revision: int | None = None  # the chip's major one, where its bootloader was asked

    @abc.abstractmethod
    def survey(self) -> str | None: ...

    @abc.abstractmethod
    def run(self) -> None: ...

    def _look(self) -> Backups:
        if self.target.greet():
            with contextlib.suppress(BoardError):  # a damaged filesystem is copied as flash
                self._list()
        if not self._files:
            bootloader = self.target.bootloader()
            self._blank, self._revision = bootloader.is_blank(), bootloader.chip.revision
        assert self.target.mac
        self.backups = Backups(self.target.mac)
        return self.backups

    def _list(self) -> None:
        assert self.target.interpreter
        self.target.report("Looking at the files")
        architecture = self.target.interpreter.architecture
        board = self.target.filesystem()
        self._files = board, Contents(board, firmware_files(architecture) if architecture else {})

    @property
    def _deployed(self) -> str:
        """A sentence to begin a question with, if the board has a model."""
        if not self._files or DEPLOYED not in self._files[1].state:
            return ""
        is_shared = self._files[1].json(DEPLOYED).get("kind") == TEXT
        return f"It runs a deployed model, which would go{', and stop on its other boards too' * is_shared}. "

    def _erase_question(self, reason: str) -> str | None:
        if self._blank:
            return None
        reason = self._deployed + reason
        if not self.wishes.backup:
            return f"{reason}. Erase it, with NO copy of what it holds?"
        if not self._files:
            return f"{reason}. Save a copy of its flash, then erase it?"
        contents = self._files[1]
        if not contents.owners:
            return f"{reason}. It holds no files of yours. Erase it?"
        size = size_text(sum(contents.files[path] for path in contents.owners))
        return f"{reason}. Save your files ({_some(contents.owners)}; {size}), then erase it?"

    def _save_files(self, paths: Collection[str], to_restore: bool, folders: Collection[str] = ()) -> None:
        assert self._files and self.backups
        files = install.read_files(*self._files, paths, self.target.report)
        self.backups.save(Copy(files, frozenset(folders)), to_restore)

    def _save_files_for_erase(self, to_restore: bool) -> None:
        if self._files and self.wishes.backup:
            with _copying("Your files"):
                self._save_files(self._files[1].writers_part(), to_restore=False)
                self._save_files(self._files[1].owners, to_restore, self._files[1].owners_folders)

    def _save_flash_for_erase(self, bootloader: Bootloader, to_restore: bool) -> None:
        assert self.backups
        if not self._files and not self._blank and self.wishes.backup:
            with _copying("The flash"):
                self.backups.save(Copy(flash=bootloader.read()), to_restore and not self.backups.was_erasing)

    def _overwrite(self, offset: int, data: bytes, what: str) -> None:
        assert self.backups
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
        assert self._files
        displaced = self._files[1].in_the_way(self._board_files(turn=0))
        if not displaced:
            return f"{self._deployed}What it has learned stays on it. Go on?" if self._deployed else None
        question = f"The firmware takes the place of your {_some(displaced)}. Save a copy, then replace?"
        return self._deployed + question

    def _reason_to_erase(self) -> str | None:
        interpreter, wanted = self.target.interpreter, self.wishes.profile
        if interpreter is None:
            return "No MicroPython answers"
        if not self._files:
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
        assert self._files and self.backups and self.target.mac
        self.backups.mark_erasing(False)

        def save(paths: set[str], folders: set[str]) -> None:
            self._save_files(paths, to_restore=True, folders=folders)
            self.began = True

        files = self._board_files(network.join(self.wishes.network, self.target.mac))
        installation = install.Installation(*self._files, files, self.target.report)
        self._save_files(self._files[1].writers_part(), to_restore=False)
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
            self.target.report("Downloading MicroPython")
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
        self._list()


class Restore(Job):
    _copy = Copy()

    def survey(self) -> str | None:
        backups = self._look()
        self._copy = copy = backups.latest()
        if copy.flash:
            return self._erase_question("The copy is of its whole flash")
        if not self._files and copy != Copy():
            raise UserError("Its files need MicroPython, which does not answer. Run `espflock flash` first.")
        if not self._files or (copy == Copy() and not (self._files[1].installed or self._files[1].state)):
            raise UserError(
                f"There is nothing to put back: no copy waits in {backups.folder}. "
                "Use the PC and the account that flashed this board."
            )
        if newer := self._files[1].replaced_by(copy.files, copy.folders):
            changed = f"Your {_some(newer)} changed since the copy."
            return f"{self._deployed}{changed} Save that too, then put the old one back?"
        return f"{self._deployed}What it has learned stays on it. Go on?" if self._deployed else None

    def run(self) -> None:
        assert self.backups
        if self._copy.flash:
            self._save_files_for_erase(to_restore=False)
            self._save_flash_for_erase(self.target.bootloader(), to_restore=False)
            self._overwrite(0, self._copy.flash, "the copy back")
        else:
            assert self._files
            replaced = self._files[1].replaced_by(self._copy.files, self._copy.folders)
            self._save_files(replaced | self._files[1].writers_part(), to_restore=False)
            self.began = True
            install.restore(*self._files, self._copy, self.target.report)
        self.backups.mark_restored()
