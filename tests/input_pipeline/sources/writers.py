"""The same samples in every format, written by the format's own library where it has one.

A sample is (key, JPEG bytes, captions). Each writer fills a folder, and returns the source's name within it.
"""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests import toys


def samples(count=12):
    def jpeg(seed):
        toys.picture(seed).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    odd = ["NA", 'a 5" nail', "two\nlines", "niño 犬"]
    return [(f"{n:04d}", jpeg(n), [f"image {n}", f"{odd[n % 4]}" + f" {n}" * (n > 3)]) for n in range(count)]


def rows(samples):
    """A row a caption, each with the image's bytes."""
    return [(f"{key}{n}", picture, text) for key, picture, captions in samples for n, text in enumerate(captions)]


def thirds(items):
    return enumerate(items[len(items) * n // 3 : len(items) * (n + 1) // 3] for n in range(3))


def pairs_of(pairs):
    def content(picture):
        picture = pairs.pictures.open(picture)
        return Path(picture).read_bytes() if isinstance(picture, str) else picture.read()

    return list(zip(map(content, pairs.picture), pairs.captions.to_pylist(), strict=True))


def tar(path, records):
    import webdataset  # which loads PyTorch

    with webdataset.TarWriter(str(path)) as writer:
        for record in records:
            writer.write(record)


def webdataset(folder, samples, suffix="tar"):
    for shard, part in thirds(rows(samples)):
        tar(folder / f"{shard:03d}.{suffix}", ({"__key__": key, "jpg": jpg, "txt": txt} for key, jpg, txt in part))
    return f"{{000..002}}.{suffix}"


def webdataset_gzipped(folder, samples):
    webdataset(folder, samples, "tar.gz")
    return "*.tar.gz"


def _img2dataset(folder, samples, write):
    """Its layout: a shard, a table of metadata with a failed download in it, and statistics."""
    for shard, part in thirds(rows(samples)):
        records = [
            {"key": key, "jpg": jpg, "txt": txt, "caption": txt, "url": f"http://example.com/{key}", "width": 20}
            for key, jpg, txt in [*part, ("failed", None, None)]
        ]
        metadata = [{k: v for k, v in record.items() if k not in ("jpg", "txt")} for record in records]
        pq.write_table(pa.Table.from_pylist(metadata), folder / f"{shard:05d}.parquet")
        (folder / f"{shard:05d}_stats.json").write_text(json.dumps({"count": len(records)}))
        write(folder / f"{shard:05d}", records, metadata)
    return ""


def img2dataset_files(folder, samples):
    def write(stem, records, metadata):
        stem.mkdir()
        for record, meta in zip(records[:-1], metadata, strict=False):
            (stem / f"{record['key']}.jpg").write_bytes(record["jpg"])
            (stem / f"{record['key']}.txt").write_bytes(record["txt"].encode())
            (stem / f"{record['key']}.json").write_text(json.dumps(meta))

    return _img2dataset(folder, samples, write)


def img2dataset_webdataset(folder, samples):
    def write(stem, records, metadata):
        both = zip(records[:-1], metadata, strict=False)
        tar(f"{stem}.tar", ({"__key__": r["key"], "jpg": r["jpg"], "txt": r["txt"], "json": m} for r, m in both))

    return _img2dataset(folder, samples, write)


def img2dataset_parquet(folder, samples):
    def write(stem, records, _):
        pq.write_table(pa.Table.from_pylist(records), f"{stem}.parquet", row_group_size=100)

    return _img2dataset(folder, samples, write)


def img2dataset_tfrecord(folder, samples):
    from input_pipeline.io.tf import tensorflow

    tf = tensorflow()

    def feature(value):
        if isinstance(value, int):
            return {"int64_list": {"value": [value]}}
        return {"bytes_list": {"value": [value.encode() if isinstance(value, str) else value]}}

    def write(stem, records, _):
        with tf.io.TFRecordWriter(f"{stem}.tfrecord") as writer:
            for record in records[:-1]:
                features = {"feature": {name: feature(value) for name, value in record.items()}}
                writer.write(tf.train.Example(features=features).SerializeToString())

    return _img2dataset(folder, samples, write)


def hugging_face_parquet(folder, samples):
    (folder / "data").mkdir()
    for shard, part in thirds(samples):
        records = [{"image": {"bytes": jpg, "path": f"{key}.jpg"}, "caption": texts} for key, jpg, texts in part]
        path = folder / f"data/train-{shard:05d}-of-00003.parquet"
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=max(3, len(part) // 4))
    return "data/train-*.parquet"


def _images(folder, samples):
    folder.mkdir(exist_ok=True)
    for key, picture, _ in samples:
        (folder / f"{key}.jpg").write_bytes(picture)
    return [(f"{key}.jpg", caption) for key, _, captions in samples for caption in captions]


def parquet_of_paths(folder, samples):
    records = [{"filepath": f"images/{name}", "title": text} for name, text in _images(folder / "images", samples)]
    pq.write_table(pa.Table.from_pylist(records), folder / "pairs.parquet")
    return "pairs.parquet"


def metadata_csv(folder, samples):
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file_name", "text"), *_images(folder, samples)])
    return ""


def metadata_jsonl(folder, samples):
    lines = [json.dumps({"file_name": name, "text": text}) for name, text in _images(folder / "train", samples)]
    (folder / "train/metadata.jsonl").write_text("\n".join(lines))
    return ""


def coco(folder, samples):
    _images(folder / "val2017", samples)
    images = [{"id": n, "file_name": f"{key}.jpg"} for n, (key, *_) in enumerate(samples)]
    notes = [(n, caption) for n, (*_, captions) in enumerate(samples) for caption in captions]
    notes = [{"id": 100 + n, "image_id": image, "caption": caption} for n, (image, caption) in enumerate(notes)]
    (folder / "annotations").mkdir()
    (folder / "annotations/captions_val2017.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return "annotations/captions_val2017.json"


def prepare_tfds(data_dir, name, features, splits, file_format="tfrecord", config=None, shards=3):
    """Returns the version's folder. `features` takes the tfds module."""
    from input_pipeline.io.tf import tensorflow

    tensorflow()
    import tensorflow_datasets as tfds

    with tfds.core.registered.skip_registration():

        class Builder(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.1.0")
            BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

            def _info(self):
                features_dict = tfds.features.FeaturesDict(features(tfds))
                return tfds.core.DatasetInfo(builder=self, features=features_dict, disable_shuffling=True)

            def _split_generators(self, _):
                return {split: self._generate_examples(examples) for split, examples in splits.items()}

            def _generate_examples(self, examples):
                yield from enumerate(examples)

    Builder.name = name
    builder = Builder(data_dir=data_dir, file_format=file_format)
    settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=settings)
    return Path(builder.data_dir)


def tfds_tfrecord(folder, samples, file_format="tfrecord"):
    """With the features of coco_captions, and half of the samples in each of the splits train and restval."""

    def features(tfds):
        captions = tfds.features.Sequence({"text": tfds.features.Text(), "id": np.int64})
        return {"image": tfds.features.Image(), "image/filename": tfds.features.Text(), "captions": captions}

    examples = [
        {
            "image": io.BytesIO(picture),
            "image/filename": f"{key}.jpg",
            "captions": [{"text": text, "id": 10 * number + n} for n, text in enumerate(captions)],
        }
        for number, (key, picture, captions) in enumerate(samples)
    ]
    splits = {"train": examples[: len(examples) // 2], "restval": examples[len(examples) // 2 :]}
    prepare_tfds(folder, "coco_captions", features, splits, file_format, "2014")
    return "coco_captions/2014/1.1.0@karpathy_train"


def tfds_array_record(folder, samples):
    return tfds_tfrecord(folder, samples, "array_record")


LOOSE = [img2dataset_files, parquet_of_paths, metadata_csv, metadata_jsonl, coco]
LIGHT = [img2dataset_parquet, hugging_face_parquet]
HEAVY = [webdataset, webdataset_gzipped, img2dataset_webdataset, img2dataset_tfrecord, tfds_tfrecord, tfds_array_record]


def fill(root, contents):
    """Writes files: bytes as they are, and anything else as JSON."""
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(root)


def pack(members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tar_format) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content or ""), 0.5
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content or b""))
    return file.getvalue()


def workbook(sheets, merged=()):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(file := io.BytesIO())
    return file.getvalue()


def table(suffix, rows):
    """The bytes of a table of dicts."""
    file = io.BytesIO()
    if suffix in ("csv", "tsv"):
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=",\t"[suffix == "tsv"])
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    if suffix in ("json", "jsonl"):
        return (json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows))).encode()
    if suffix == "xlsx":
        return workbook({"Sheet": [list(rows[0]), *(list(row.values()) for row in rows)]})
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file, write_page_checksum=True)
    else:
        with pa.ipc.new_stream(file, (whole := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write_table(whole, max_chunksize=2)
    return file.getvalue()


TABLES = ["csv", "tsv", "jsonl", "json", "parquet", "arrow", "xlsx"]
