//! Finds a reply in which the master's node calls itself a replica. Some clients remember that and
//! stop writing, so the request is sent again to the next master instead.

use crate::command::Class;
use crate::resp::reply;
use crate::resp::request::Request;

/// `requests` are one command, a whole transaction, or an EXEC of the commands that were `queued`.
pub(in crate::relay) fn says_replica(requests: &[u8], queued: &[u8], answer: &[u8]) -> bool {
    let (Some(last), Some(answer)) = (Request::each(requests).last(), reply::frames(answer).last())
    else {
        return false;
    };
    if last.command().class() != Class::Exec {
        return names_replica(last, answer);
    }
    let commands = Request::each(queued).chain(Request::each(requests).skip(1));
    (commands.zip(reply::elements(answer))).any(|(request, answer)| names_replica(request, answer))
}

fn names_replica(request: Request<'_>, answer: &[u8]) -> bool {
    let role = match request.command().class() {
        Class::Hello => reply::field(answer, "role"),
        Class::Role => reply::elements(answer).next(),
        _ => return false,
    };
    match role {
        Some(role) => matches!(reply::text(role), Some(b"slave" | b"replica")),
        None => memchr::memmem::find(answer, b"\r\nrole:slave\r\n").is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    #[test]
    fn only_the_replies_that_name_a_role_are_believed() {
        let says = |lines: &[&str], queued: &[&str], answer: &str| {
            let join = |lines: &[&str]| lines.iter().flat_map(|it| words(it)).collect::<Vec<_>>();
            says_replica(&join(lines), &join(queued), answer.as_bytes())
        };
        let (slave, master) = ("*1\r\n$5\r\nslave\r\n", "*1\r\n$6\r\nmaster\r\n");
        assert!(says(&["ROLE"], &[], slave) && !says(&["ROLE"], &[], master));
        assert!(says(&["HELLO"], &[], "%1\r\n+role\r\n+replica\r\n"));
        assert!(says(&["INFO"], &[], "$15\r\n#\r\nrole:slave\r\n\r\n"));
        let both = format!("*2\r\n{slave}{master}");
        assert!(says(&["EXEC"], &["ROLE", "LRANGE k 0 0"], &both));
        let whole = format!("+OK\r\n+QUEUED\r\n+QUEUED\r\n{both}");
        assert!(says(
            &["MULTI", "ROLE", "LRANGE k 0 0", "EXEC"],
            &[],
            &whole
        ));
        assert!(!says(
            &["MULTI", "LRANGE k 0 0", "ROLE", "EXEC"],
            &[],
            &whole
        ));
    }
}
