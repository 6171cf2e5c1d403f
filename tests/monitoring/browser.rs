//! Headless Chromium, driven through ChromeDriver.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use testkit::{PATIENCE, Port, Process, wait_until};

pub struct Browser {
    session: String,
    port: Port,
    _driver: Process,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let port = Port::reserve();
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}"));
        let driver = Process::spawn("chromedriver", command);
        driver.wait_alive("to listen", || TcpStream::connect(port.address()).is_ok());

        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--hide-scrollbars",
        ];
        // Chromium refuses to start its sandbox as root.
        args.extend(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let wanted =
            json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "ALL"}});
        let created = request(
            &port,
            "POST /session",
            &json!({"capabilities": {"alwaysMatch": wanted}}),
        );
        let browser = Self {
            session: created["sessionId"].as_str().expect("no session").into(),
            port,
            _driver: driver,
        };
        browser.post("url", json!({"url": url}));
        browser
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post(
            "execute/sync",
            json!({"script": format!("return {expression}"), "args": []}),
        )
    }

    /// The visible text of each element that matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let texts = format!("[...document.querySelectorAll({selector:?})].map((e) => e.innerText)");
        serde_json::from_value(self.eval(&texts)).unwrap()
    }

    #[track_caller]
    pub fn wait_text(&self, selector: &str, part: &str) {
        wait_until(&format!("{selector} to show {part:?}"), || {
            self.texts(selector).iter().any(|text| text.contains(part))
        });
    }

    /// Errors of scripts, of requests and of the content policy, since the last call.
    pub fn console(&self) -> Value {
        self.post("se/log", json!({"type": "browser"}))
    }

    pub fn emulate(&self, width: u32, scheme: &str) {
        let screen =
            json!({"width": width, "height": 600, "deviceScaleFactor": 1.5, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", features);
    }

    /// Saves the whole page in `target/tmp`.
    pub fn screenshot(&self, name: &str) {
        let shot = self.devtools(
            "Page.captureScreenshot",
            json!({"captureBeyondViewport": true}),
        );
        let png = BASE64_STANDARD.decode(shot["data"].as_str().unwrap());
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png"));
        fs::write(path, png.unwrap()).unwrap();
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post(
            "goog/cdp/execute",
            json!({"cmd": command, "params": parameters}),
        )
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        request(
            &self.port,
            &format!("POST /session/{}/{path}", self.session),
            &body,
        )
    }
}

impl Drop for Browser {
    /// Killing the driver would leave Chromium running.
    fn drop(&mut self) {
        if let Ok(mut stream) = send(&self.port, &format!("DELETE /session/{}", self.session), "") {
            drop(stream.read(&mut [0]));
        }
    }
}

#[track_caller]
fn request(port: &Port, line: &str, body: &Value) -> Value {
    let mut response = BufReader::new(send(port, line, &body.to_string()).unwrap());
    let head = response.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
    // The driver keeps the connection open, so only the end of the JSON ends the body.
    let mut bodies = serde_json::Deserializer::from_reader(response).into_iter::<Value>();
    let mut body = bodies.next().expect("no body").unwrap();
    assert!(head[0].contains(" 200 "), "{line}: {body}");
    body["value"].take()
}

fn send(port: &Port, line: &str, body: &str) -> std::io::Result<TcpStream> {
    let (address, length) = (port.address(), body.len());
    let mut stream = TcpStream::connect(&address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let request =
        format!("{line} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {length}\r\n\r\n{body}");
    stream.write_all(request.as_bytes())?;
    Ok(stream)
}
