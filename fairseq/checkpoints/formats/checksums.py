"""Verifying a checkpoint against the CRC-32 that torch.save stores for each record of its zip archive.

torch.load does not check them. Upstream's files have them too, and they stay valid if a script resaves a file.
"""

import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import torch
from torch import Tensor, UntypedStorage

Checksums = dict[int, int]  # the expected CRC-32 of each storage, by its address
_CHUNK_BYTES = 1 << 20


def read_checksums(path: Path, storages: Sequence[UntypedStorage]) -> Checksums:
    """Verify the pickle in `path`, and return the checksums of `storages`, which must be all its mapped storages.

    A corrupt file can raise almost any exception type.
    """
    with ZipFile(path) as archive:
        records = sorted(archive.infolist(), key=lambda record: record.header_offset)
        pickle_record = next(record for record in records if record.filename.endswith("/data.pkl"))
        if not pickle_record.CRC:  # saved under torch.serialization.set_crc32_options(False)
            return {}
        archive.read(pickle_record)  # raises BadZipFile on a mismatch
    prefix = pickle_record.filename.removesuffix(".pkl") + "/"
    checksums = [record.CRC for record in records if record.filename.startswith(prefix) and record.file_size]
    # The file is mapped once, so the order of addresses is the order of records.
    return dict(zip(sorted({storage.data_ptr() for storage in storages if storage.nbytes()}), checksums, strict=True))


def verify_archive(path: Path) -> None:
    """Raise BadZipFile if a record of `path` fails its CRC-32. The file is streamed, so its pages are not mapped."""
    with ZipFile(path) as archive, ThreadPoolExecutor(torch.get_num_threads()) as pool:

        def verify_record(record: ZipInfo) -> None:
            with archive.open(record) as stream:
                while stream.read(_CHUNK_BYTES):
                    pass

        list(pool.map(verify_record, (record for record in archive.infolist() if record.CRC)))


def match_checksums(tensors: Iterable[Tensor], checksums: Checksums) -> bool:
    """Return whether each storage of `tensors` that is listed in `checksums` has its expected CRC-32."""
    storages = {storage.data_ptr(): storage for storage in map(Tensor.untyped_storage, tensors)}

    def has_expected_checksum(address: int) -> bool:
        content = torch.empty(0, dtype=torch.uint8).set_(storages[address])
        return zlib.crc32(content.numpy().data) == checksums[address]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # zlib releases the GIL
        return all(pool.map(has_expected_checksum, storages.keys() & checksums.keys()))
