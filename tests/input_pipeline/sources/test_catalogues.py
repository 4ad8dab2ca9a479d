"""Catalogues and photo folders as shops, spreadsheets, phones and file servers leave them."""

import datetime
import io
import json
import shlex
import sys
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.sources import Options, memory, read_classes, read_pairs
from lit_jax.search import rows as index_rows
from tests.input_pipeline.sources.writers import TABLES, fill, pack, pairs_of, table, workbook

IMAGES = {f"{name}.jpg": name.encode() for name in "abcd"}


@pytest.fixture
def read(tmp_path):
    def read(content, source="t.csv", files=IMAGES, **options):
        content = content.encode() if isinstance(content, str) else content
        fill(tmp_path, files | ({source.partition("@")[0]: content} if content else {}))
        return read_pairs(f"{tmp_path}/{source}", Options(**options))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "image,title\na.jpg,mug\nb.jpg,\n",
        "sku,image,title\nM1,a.jpg,mug\nP1,b.jpg,\n",
        "category,image,title\ncups,a.jpg,mug\ncups,b.jpg,\n",
        "id,image,title\n1,a.jpg,mug\n1,a.jpg,\n",
        "sku,image,title\nM1,a.jpg,mug\nP1,b.jpg,\n,c.jpg,\nM1,d.jpg,\n",
        "image,image_256,title\na.jpg,b.jpg,mug\n",
    ],
)
def test_a_caption_goes_to_no_other_item(read, text):
    assert pairs_of(read(text)) == [(b"a", "mug")]


def test_an_image_without_its_text_file_is_not_of_the_item_above(read):
    files = IMAGES | {"a.json": {"id": 1, "caption": "mug"}}
    assert pairs_of(read(None, "", files)) == [(b"a", "mug")]


def test_a_comma_in_a_name_and_a_named_stem(read):
    files = IMAGES | {"mug, red.jpg": b"red"}
    text = 'Foto 1,Foto 2,title\n"mug, red.jpg",b.jpg,mug\n'
    assert pairs_of(read(text, files=files, image_column="foto")) == [(b"red", "mug"), (b"b", "mug")]
    assert pairs_of(read(text, files=files, image_column="Foto 2")) == [(b"b", "mug")]


def test_the_images_of_an_item_share_its_id_in_an_index(read):
    text = "Handle,Title,Vendor,Image Src,Position\nmug,A mug,Acme,a.jpg,1\nmug,,,b.jpg,2\npan,A pan,,c.jpg,1\n"
    keep = ("Vendor", "Position")
    found = index_rows.table_of("t", read(text, only="image", id_column="Handle", keep_columns=keep), "image", keep)
    assert found["id"].to_pylist() == ["mug", "mug", "pan"] and found["Vendor"].to_pylist() == ["Acme", "Acme", ""]
    with pytest.raises(InputError, match="repeat another's"):
        index_rows.table_of("t", read(text + "mug,A cup,,d.jpg,1\n", only="image", id_column="Handle"), "image", ())


def test_templates_beside_a_caption_and_their_faults(read):
    text = "image,title,colour\na.jpg,mug,{red}\n"
    found = read(text, caption_column="title", caption_templates=("in {colour}",))
    assert found.captions.to_pylist() == ["mug", "in {red}"]
    assert read(text, caption_templates=("{size}",), evaluation=True).captions.to_pylist() == ["mug"]
    for template, message in ("{size}", "no column 'size' for data.caption_templates"), ("size", "names no column"):
        with pytest.raises(InputError, match=message):
            read(text, caption_templates=(template,))


def test_unquoted_commas_in_the_last_column(read):
    found = read("id,image,title\n1,a.jpg,tie, pin, and cap\n2,b.jpg,red,blue\n3,c.jpg,x\n4,d.jpg,y\n5,a.jpg,z\n")
    assert found.captions.to_pylist()[:2] == ["tie, pin, and cap", "red,blue"]


@pytest.mark.parametrize(
    "text",
    [
        "image,title\na.jpg,a mug,train\nb.jpg,a pan,test\n",
        "image,price,title\na.jpg,9,50,a mug\nb.jpg,3,a pan\nc.jpg,4,a cup\n",
        "image,note,title\na.jpg,is old, worn,a mug\nb.jpg,is new,a pan\nc.jpg,is new,a cup\n",
        "image,title\na.jpg,b.jpg, a mug\n",
    ],
)
def test_a_comma_that_may_be_another_columns_is_refused(read, text):
    with pytest.raises(InputError, match="line 2 has more cells"):
        read(text)


@pytest.mark.parametrize("image_folder", ["photos", None])
@pytest.mark.parametrize(
    "spell",
    ["C:\\Users\\me\\photos\\{}".format, "/photos/{}".format, "/no/such/photos/{}".format, "PHOTOS/{}".format],
)
def test_paths_from_another_machine(read, spell, image_folder):
    files = {"photos/cats/1.JPG": b"cat", "photos/dogs/1.jpg": b"dog", "photos/cafe\u0301.jpg": b"cafe"}
    names = {"cats/1.jpg": "cat", "dogs/1.jpg": "dog", "caf\u00e9.jpg": "cafe"}
    text = "image,text\n" + "".join(f"{spell(name)},{word}\n" for name, word in names.items())
    assert pairs_of(read(text, files=files, image_folder=image_folder)) == [(x.encode(), x) for x in names.values()]


def test_one_other_spelling_among_many_paths(read):
    files = {f"{number}.jpg": b"x" for number in range(300)} | {unicodedata.normalize("NFD", "\u00dc.JPG"): b"u"}
    text = "image,text\n" + "".join(f"{name},x\n" for name in [*list(files)[:300], "\u00fc.jpg"])
    assert pairs_of(read(text, files=files))[-1] == (b"u", "x")


def test_a_path_is_not_given_another_images_file(read):
    files = {"photos/dogs/1.jpg": b"1", "photos/dogs/2.jpg": b"2", "photos/hens/2.jpg": b"hen"}
    found = read("image,text\n/old/cats/1.jpg,cat\n/old/dogs/2.jpg,dog\n", files=files, image_folder="photos")
    assert not Path(found.pictures.open(0)).exists() and Path(found.pictures.open(1)).read_bytes() == b"2"
    assert pairs_of(read("image,text\n/old/1.jpg,x\n", image_folder="photos")) == [(b"1", "x")]
    with pytest.raises(InputError, match="may be any of"):
        read("image,text\n/old/2.jpg,x\n", image_folder="photos")
    with pytest.raises(InputError, match="may be either"):
        read("image,text\n/old/a/1.jpg,x\n/old/b/1.jpg,y\n", image_folder="photos")


def test_a_workbook_as_people_keep_one(read):
    day = datetime.date(2024, 1, 31)
    rows = [["Spring"], [], [None, "File", "Title", "EAN", "Added"], [None, "a.jpg", "mug", 4006381333931, day]]
    rows += [[None, "b.jpg", None, 0.1 + 0.2], [], [None, "c.jpg", 1984]]
    content = workbook({"Notes": [["Read", "me"]], "Products": rows}, merged=["C4:C5"])
    found = read(content, "t.xlsx", keep_columns=("EAN", "Added"))
    assert pairs_of(found) == [(b"a", "mug"), (b"b", "mug"), (b"c", "1984")]
    assert found.metadata.to_pylist() == ["4006381333931\x002024-01-31", "0.3\0", "\0"]


def test_an_open_document_sheet(read):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    row = f"<table:table-row>{cell}{cell}</table:table-row>"
    sheet = f'<table:table table:name="One">{row.format("image", "text")}{row.format("a.jpg", "mug")}</table:table>'
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{sheet}</office:spreadsheet>")
    assert pairs_of(read(file.getvalue(), "t.ods")) == [(b"a", "mug")]


def test_several_sheets_are_splits_or_must_be_chosen(read):
    one, other = [["image", "text"], ["a.jpg", "mug"]], [["image", "text"], ["b.jpg", "pan"]]
    assert pairs_of(read(workbook({"test": one, "train": other}), "t.xlsx")) == [(b"b", "pan")]
    with pytest.raises(InputError, match=r"several sheets: Old, New one\. Name one, as in .*t.xlsx@Old"):
        read(workbook({"Old": one, "New one": other}), "t.xlsx")
    assert pairs_of(read(None, "t.xlsx@New one")) == [(b"b", "pan")]


@pytest.mark.parametrize("suffix", TABLES)
def test_urls_get_a_command_that_keeps_the_named_columns(read, suffix):
    rows = [{"SKU": "M1", "Title": "mug", "Image Src": "https://localhost/a.jpg?v=1", "Sale price": "5"}]
    with pytest.raises(InputError, match="as URLs, in the column Image Src") as error:
        read(table(suffix, rows), f"t.{suffix}", id_column="sku", keep_columns=("sale price",))
    words = shlex.split(str(error.value).splitlines()[1])
    flags = dict(zip(words[1::2], words[2::2], strict=True))
    assert (flags["--url_col"], flags["--caption_col"]) == ("Image Src", "Title")
    assert json.loads(flags["--save_additional_columns"]) == ["SKU", "Sale price"]
    needs_saving = suffix in ("arrow", "xlsx")
    assert ("Save it as" in str(error.value)) == needs_saving
    assert flags["--input_format"] == ("csv" if needs_saving else suffix)


def test_what_img2dataset_would_refuse_is_named(read):
    with pytest.raises(InputError, match=r"with commas .* rename yours to my_width, my_url"):
        read("url;image_link;title;width\nx;http://localhost/a;mug;3\n", keep_columns=("width",))


def test_a_dict_of_dataset_columns(tmp_path):
    import datasets

    data = datasets.Dataset.from_dict({"photo": [f"{fill(tmp_path, IMAGES)}/a.jpg"], "name": ["mug"]})
    assert pairs_of(memory.read({"image": data["photo"], "text": data["name"]}, Options())) == [(b"a", "mug")]


def label_sets(tmp_path, suffix, cells, **options):
    rows = [{"image": image} | row for image, row in zip(IMAGES, cells, strict=False)]
    classes = read_classes(f"{fill(tmp_path, IMAGES | {f't.{suffix}': table(suffix, rows)})}/t.{suffix}", **options)
    sets = classes.label[:, None] if classes.label_sets is None else classes.label_sets.to_pylist()
    return [[classes.names[label] for label in each] for each in sets]


@pytest.mark.parametrize("separator", ["|", "; ", ", ", " "])
def test_labels_that_list_several_classes(tmp_path, separator):
    wanted = [["cat", "dog"], ["cat"], ["dog"], ["cat", "hen"]]
    assert label_sets(tmp_path, "csv", [{"labels": separator.join(each)} for each in wanted]) == wanted


def test_commas_and_spaces_within_a_name(tmp_path):
    names = ["tench, Tinca tinca", "sea lion", "lion", "sea"]
    assert label_sets(tmp_path, "csv", [{"label": name} for name in names]) == [[name] for name in names]


@pytest.mark.parametrize("suffix", TABLES)
def test_multi_hot_columns_and_lists(tmp_path, suffix):
    ones = [[1, 0, 0], [0, 1, 1], [0, 0, 0], [0, 0, 1]]
    rows = [{"cat": a, "dog": b, "sea_lion": c, "width": 7} for a, b, c in ones]
    assert label_sets(tmp_path, suffix, rows) == [["cat"], ["dog", "sea lion"], [], ["sea lion"]]
    assert label_sets(tmp_path, suffix, rows[:2], label_column="cat,dog") == [["cat"], ["dog"]]
    lists = [{"labels": str(each) if suffix == "xlsx" else each} for each in ones]
    assert label_sets(tmp_path, suffix, lists) == [["0"], ["1", "2"], [], ["2"]]


def test_texts_named_after_the_whole_image(read):
    files = {"1.jpg": b"1", "1.jpg.txt": b"one", "1.png": b"2", "1.png.txt": b"two", "3.JPG": b"3", "3.JPG.txt": b"x"}
    wanted = [(b"1", "one"), (b"2", "two"), (b"3", "x")]
    assert pairs_of(read(None, "", files)) == wanted
    assert pairs_of(read(pack(files.items()), "t.tar", {})) == wanted


def test_a_folder_of_photos(read, caplog):
    photos = ["1.jpg", "1.png", "2.HEIC", "3.jxl", "thumbs/9.jpg"]
    litter = ["@eaDir/1.jpg/SYNOPHOTO_THUMB_M.jpg", "#recycle/4.jpg", "x/$RECYCLE.BIN/5.jpg", "thumbs/1.jpg", "6.CR2"]
    found = read(None, "", dict.fromkeys(photos + litter, b"x"), only="image")
    assert [found.pictures.name(image) for image in found.picture] == photos
    assert "1 image(s) in formats that are not read (.cr2), such as 6.CR2" in caplog.text


@pytest.mark.parametrize(("kind", "module"), [("HEIF", "pillow_heif.HeifImagePlugin"), ("JXL", "pillow_jxl")])
def test_plugins_read_heic_and_jpeg_xl_or_the_extra_is_named(monkeypatch, kind, module):
    __import__(module)
    Image.new("RGB", (48, 32), (200, 30, 90)).save(file := io.BytesIO(), kind, quality=95)
    pixels = np.asarray(decoding.decode(file.getvalue()), int)
    assert pixels.shape == (32, 48, 3) and np.abs(pixels - (200, 30, 90)).max() <= 4
    with pytest.raises(InputError):
        decoding.decode(file.getvalue()[:20])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"lit_jax\[photos\]"):
        decoding.decode(file.getvalue())
