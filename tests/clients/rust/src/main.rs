//! The `redis` crate on its default settings, with a blocking or a multiplexed connection.

use std::error::Error;
use std::time::Duration;
use std::{env, thread};

use redis::{Client, RedisResult};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, port, mode] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: redis-crate PORT sync|async".into());
    };
    let client = Client::open(format!("redis://127.0.0.1:{port}"))?;
    let done = format!("done:redis-crate-{mode}");
    let transaction = |job| redis::pipe().atomic().rpush(&done, job).llen(&done).clone();
    if mode == "sync" {
        let mut connection = client.get_connection()?;
        run(|job| transaction(job).exec(&mut connection));
    } else {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let mut connection = runtime.block_on(client.get_multiplexed_async_connection())?;
        run(|job| runtime.block_on(transaction(job).exec_async(&mut connection)));
    }
    Ok(())
}

/// Submits numbered jobs for ever, and prints the outcome of each for the driver.
fn run(mut submit: impl FnMut(u64) -> RedisResult<()>) {
    for job in 0.. {
        match submit(job) {
            Ok(()) => println!("ok {job}"),
            Err(error) if error.is_timeout() => println!("timeout {job}"),
            Err(error) => println!("error {error}"),
        }
        thread::sleep(Duration::from_millis(50));
    }
}
