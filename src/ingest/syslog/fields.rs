//! The fields of a message of RFC 5424 or RFC 3164, as pieces of its own bytes, which need not be UTF-8.

#[rustfmt::skip]
const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv",
    "ftp", "ntp", "audit", "alert", "clock",
    "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
const SEVERITIES: [&str; 8] =
    ["emerg", "alert", "crit", "err", "warning", "notice", "info", "debug"];
const MONTHS: &[u8] = b"JanFebMarAprMayJunJulAugSepOctNovDec";
/// The longest that either RFC allows, which is a host's name.
const WORD_BYTES_MAX: usize = 255;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fields<'a> {
    pub facility: &'static str,
    pub severity: &'static str,
    pub time: Option<&'a [u8]>,
    pub host: Option<&'a [u8]>,
    pub app: Option<&'a [u8]>,
    pub pid: Option<&'a [u8]>,
    pub msgid: Option<&'a [u8]>,
    /// Structured data, brackets and all.
    pub data: Option<&'a [u8]>,
    /// All that follows the fields.
    pub text: &'a [u8],
}

/// `None` unless it begins with a priority. What follows that is text if it fits neither RFC.
pub fn parse(message: &[u8]) -> Option<Fields<'_>> {
    let rest = message.strip_prefix(b"<")?;
    let digits = rest.iter().take(3).take_while(|byte| byte.is_ascii_digit()).count();
    let priority: usize = str::from_utf8(&rest[..digits]).ok()?.parse().ok()?;
    let bare = Fields {
        facility: FACILITIES.get(priority / 8)?,
        severity: SEVERITIES[priority % 8],
        text: rest[digits..].strip_prefix(b">")?,
        ..Fields::default()
    };
    Some(rfc_5424(bare).or_else(|| rfc_3164(bare)).unwrap_or(bare))
}

/// Takes printable ASCII, and the space or the end after it.
fn word<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length =
        rest.iter().take(WORD_BYTES_MAX).take_while(|byte| byte.is_ascii_graphic()).count();
    let (word, after) = rest.split_at(length);
    *rest = after_space(after).filter(|_| length > 0)?;
    Some(word)
}

fn after_space(bytes: &[u8]) -> Option<&[u8]> {
    if bytes.is_empty() { Some(bytes) } else { bytes.strip_prefix(b" ") }
}

/// Whether `bytes` begin as `shape` does, where `9` is any digit and `_` a digit or a space.
fn has_shape(bytes: &[u8], shape: &[u8]) -> bool {
    let fits = |(byte, wanted): (&u8, &u8)| match wanted {
        b'9' => byte.is_ascii_digit(),
        b'_' => byte.is_ascii_digit() || *byte == b' ',
        _ => byte == wanted,
    };
    bytes.len() >= shape.len() && bytes.iter().zip(shape).all(fits)
}

fn is_iso_time(word: &[u8]) -> bool {
    has_shape(word, b"9999-99-99T99:99:99")
}

fn rfc_5424(bare: Fields<'_>) -> Option<Fields<'_>> {
    let mut rest = bare.text.strip_prefix(b"1 ")?;
    let mut field = || word(&mut rest).map(|word| (word != b"-").then_some(word));
    let (time, host, app, pid, msgid) = (field()?, field()?, field()?, field()?, field()?);
    let (data, rest) = match rest.strip_prefix(b"-") {
        Some(rest) => (None, rest),
        None => rest.split_at_checked(data_len(rest)?).map(|(data, rest)| (Some(data), rest))?,
    };
    let text = after_space(rest).filter(|_| time.is_none_or(is_iso_time))?;
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    Some(Fields { time, host, app, pid, msgid, data, text, ..bare })
}

/// Of the elements at the front, such as `[id name="a \"value\""][other]`.
fn data_len(bytes: &[u8]) -> Option<usize> {
    let (mut rest, mut is_quoted) = (bytes.strip_prefix(b"[")?, false);
    loop {
        rest = match rest {
            [] => return None,
            [b'\\', _, rest @ ..] if is_quoted => rest,
            [b']', b'[', rest @ ..] => rest,
            [b']', rest @ ..] if !is_quoted => return Some(bytes.len() - rest.len()),
            [byte, rest @ ..] => {
                is_quoted ^= *byte == b'"';
                rest
            }
        };
    }
}

/// Also with the time of RFC 5424, as rsyslog forwards, and without a host, as the C library writes.
fn rfc_3164(bare: Fields<'_>) -> Option<Fields<'_>> {
    let (month, day) = bare.text.split_at_checked(3)?;
    let shapes: [&[u8]; 2] = [b" _9 99:99:99 ", b" 9 99:99:99 "];
    let shape = shapes.into_iter().find(|shape| has_shape(day, shape));
    let mut rest = bare.text;
    let time = match shape.filter(|_| MONTHS.chunks(3).any(|name| name == month)) {
        Some(shape) => rest.split_off(..3 + shape.len())?.trim_ascii_end(),
        None => word(&mut rest).filter(|word| is_iso_time(word))?,
    };
    let mut after = rest;
    let is_host = |word: &&[u8]| !word.ends_with(b":") && !word.contains(&b'[');
    let host = word(&mut after).filter(is_host).inspect(|_| rest = after);
    let untagged = Fields { time: Some(time), host, text: rest, ..bare };
    Some(with_tag(untagged).unwrap_or(untagged))
}

/// Takes `app: ` or `app[pid]: ` from the text.
fn with_tag(fields: Fields<'_>) -> Option<Fields<'_>> {
    let mut text = fields.text;
    let tag = word(&mut text)?.strip_suffix(b":")?;
    let (app, pid) = match tag.strip_suffix(b"]").zip(memchr::memrchr(b'[', tag)) {
        Some((open, at)) => (&open[..at], Some(&open[at + 1..])),
        None => (tag, None),
    };
    Some(Fields { app: Some(app), pid, text, ..fields })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(message: impl AsRef<[u8]>) -> Option<String> {
        let Fields { facility, severity, time, host, app, pid, msgid, data, text } =
            parse(message.as_ref())?;
        let all = [time, host, app, pid, msgid, data, Some(text)];
        let all = all.map(|field| String::from_utf8_lossy(field.unwrap_or_default()));
        Some(format!("{facility}.{severity}|{}", all.join("|")))
    }

    #[test]
    fn messages_of_both_rfcs_give_their_fields() {
        for (message, fields) in [
            (
                "<34>1 2003-10-11T22:14:15.003Z box.example.com su - ID47 - \u{feff}it failed",
                "auth.crit|2003-10-11T22:14:15.003Z|box.example.com|su||ID47||it failed",
            ),
            (
                r#"<165>1 - ::1 app 8710 - [a b="\"] [\\"][c] [text]"#,
                r#"local4.notice||::1|app|8710||[a b="\"] [\\"][c]|[text]"#,
            ),
            ("<0>1 - - - - - -", "kern.emerg|||||||"),
            ("<191>1 - - - - - [a]", "local7.debug||||||[a]|"),
            ("<34>Oct 11 22:14:15 box su: no", "auth.crit|Oct 11 22:14:15|box|su||||no"),
            ("<13>Feb  5 17:32:18 10.0.0.99 Go: ", "user.notice|Feb  5 17:32:18|10.0.0.99|Go||||"),
            ("<13>Feb 5 17:32:18 box Use it!", "user.notice|Feb 5 17:32:18|box|||||Use it!"),
            ("<30>Jan 02 03:04:05 cron[17]: ran", "daemon.info|Jan 02 03:04:05||cron|17|||ran"),
            (
                "<30>2027-01-02T03:04:05+01:00 box a[1]: b",
                "daemon.info|2027-01-02T03:04:05+01:00|box|a|1|||b",
            ),
        ] {
            assert_eq!(shown(message).unwrap(), fields);
        }
        assert_eq!(
            shown(b"<14>1 - box - - - - caf\xe9").unwrap(),
            "user.info||box|||||caf\u{fffd}"
        );
    }

    #[test]
    fn nothing_is_guessed_of_what_fits_neither() {
        for text in
            ["", "disk full", "1 of 2 disks is up - so", "1 - - - - - [a", "Now 11 22:14:15 x"]
        {
            assert_eq!(shown(format!("<14>{text}")).unwrap(), format!("user.info|||||||{text}"));
        }
        for message in ["", "plain", "<>", "<192>x", "<+1>x", "<1234>x", "<14"] {
            assert_eq!(shown(message), None);
        }
    }
}
