"""What the node has seen of the objects as they arrived."""

from cbct2ct.core.findings import Finding

OTHER_CONTENT = Finding(
    "same_uid",
    "warn",
    "{} object(s) came with other content under a UID that was already used, such as {}. All are kept. Check why, "
    "and delete what is wrong.",
)
CONTESTED_SERIES = Finding(
    "same_series",
    "warn",
    "Images of one series came under two patient IDs. Check whose it is; only the first ID's are used.",
)
SET_ASIDE = Finding(
    "same_series",
    "warn",
    "{} image(s) are not used, since another patient has a series of their UID. They are in {}. If the other ID was "
    "wrong, delete that patient's folder of received files, and send again.",
)
REFUSED_OBJECTS = Finding(
    "refused_objects",
    "warn",
    "{} object(s) were broken or could not be stored, and have not come again. Send them again.",
)
ENDED_THE_WORKER = Finding(
    "input", "fail", "Its conversion ended abruptly twice, as when the memory runs out. The node will try again."
)
