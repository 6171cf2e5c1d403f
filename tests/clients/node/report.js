// Submits numbered jobs for ever, and prints the outcome of each for the driver.

import { argv } from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

export const address = { host: "127.0.0.1", port: Number(argv[2]) };

export function complain(error) {
  console.log(`error ${JSON.stringify(String(error))}`);
}

export async function run(submit) {
  for (let job = 0; ; job++) {
    await submit(job).then(() => console.log(`ok ${job}`), complain);
    await sleep(50);
  }
}
